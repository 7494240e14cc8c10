"""Bad input gets an error that names the argument, through every interface."""

import re

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import assert_identical

ops = torch.ops.softmax_ext
# torch.ops reports an argument of the wrong Python type as a RuntimeError.
WRONG_TYPE = (TypeError, RuntimeError)


def ones(*shape, dtype=torch.float32, device="cpu"):
    return torch.ones(shape, dtype=dtype, device=device)


def classes(*shape, device="cpu"):
    return ones(*shape, dtype=torch.int64, device=device)


def refusals(*rows):
    """Each row is the arguments that differ from a good call, the error and what it must say."""
    return pytest.mark.parametrize(
        ("change", "error", "message"), rows, ids=[re.sub(r"\W+", " ", row[2]) for row in rows]
    )


def assert_refused(call, arguments, error, message):
    tensors = [t for t in arguments.values() if torch.is_tensor(t) and not t.is_meta]
    before = [tensor.clone() for tensor in tensors]
    with pytest.raises(error, match=message):
        call(**arguments)
    assert_identical(tensors, before)


@refusals(
    ({"dim": 2}, IndexError, r"\[-2, 1\].* 2"),
    ({"dim": -3}, IndexError, r"\[-2, 1\].* -3"),
    ({"dim": (0, 5)}, IndexError, r"\[-2, 1\].* 5"),
    ({"dim": 1, "input": ones()}, IndexError, r"\[-1, 0\]"),
    ({"dim": 2, "input": ones(0, 3)}, IndexError, r"\[-2, 1\]"),
    ({"dim": (1, -1)}, ValueError, "dim"),
    ({"dim": ()}, ValueError, "dim"),
    ({"input": classes(3)}, NotImplementedError, "int64.*dtype="),
    ({"input": classes(0)}, NotImplementedError, "int64.*dtype="),
    ({"input": ones(3, dtype=torch.bool)}, NotImplementedError, "bool.*dtype="),
    ({"input": ones(3, dtype=torch.complex64)}, NotImplementedError, "complex.*dtype="),
    ({"input": ones(3, dtype=torch.float8_e5m2)}, NotImplementedError, "float8.*dtype="),
    ({"dtype": torch.int32}, NotImplementedError, "int32"),
    ({"mask": ones(4)}, ValueError, "mask"),
    ({"mask": ones(5, 2, 3)}, ValueError, "mask"),
    ({"mask": ones(2, 3), "input": ones(1, 3)}, ValueError, "mask"),
    ({"mask": ones(4), "input": ones(0, 3)}, ValueError, "mask"),
    ({"mask": classes(3)}, TypeError, "mask"),
    ({"mask": ones(3, dtype=torch.uint8)}, TypeError, "mask"),
    ({"mask": ones(3, dtype=torch.complex64)}, TypeError, "mask"),
    ({"mask": ones(3, device="meta")}, ValueError, "mask"),
    ({"is_causal": True, "input": ones(3)}, ValueError, "is_causal"),
    ({"scale": ones(4)}, ValueError, "scale"),
    ({"scale": ones(5, 2, 3)}, ValueError, "scale"),
    ({"scale": 1j}, TypeError, "scale"),
    ({"memory_format": torch.channels_last}, ValueError, "memory_format"),
    ({"input": [1.0, 2.0]}, WRONG_TYPE, "input"),
    ({"dim": 1.0}, WRONG_TYPE, "dim"),
    ({"dim": "last"}, WRONG_TYPE, "dim"),
    ({"dim": None}, WRONG_TYPE, "dim"),
    ({"dim": (0, 1.5)}, WRONG_TYPE, "dim"),
    ({"dtype": "float32"}, WRONG_TYPE, "dtype"),
    ({"scale": "2"}, WRONG_TYPE, "scale"),
    ({"mask": [True, False, True]}, WRONG_TYPE, "mask"),
    ({"is_causal": "yes"}, WRONG_TYPE, "is_causal"),
    ({"safe": "yes"}, WRONG_TYPE, "safe"),
    ({"memory_format": "preserve"}, WRONG_TYPE, "memory_format"),
    ({"axis": 1}, WRONG_TYPE, "axis"),
)
def test_softmax_refuses(function, change, error, message):
    for call in (function, getattr(ops, function.__name__)):
        assert_refused(call, {"input": ones(2, 3)} | change, error, message)


def test_options_are_keyword_only(function):
    with pytest.raises(TypeError, match="positional"):
        function(ones(3), -1, None, 0.5)


def test_sparse_input_is_refused_as_in_torch(function):
    with pytest.raises(RuntimeError, match=r"(?i)sparse|strided"):
        function(torch.eye(3).to_sparse())


def test_the_checks_hold_on_meta_tensors_too(function):
    input = ones(2, 3, device="meta")
    with pytest.raises(IndexError, match=r"\[-2, 1\]"):
        function(input, 2)
    with pytest.raises(ValueError, match="mask"):
        function(input, mask=ones(4, device="meta"))


@refusals(
    ({"input": classes(2, 3)}, NotImplementedError, "int64.*dtype="),
    ({"input": ones()}, ValueError, "input"),
    ({"input": ones(2, 0)}, IndexError, "(?i)target"),
    ({"dtype": torch.int64}, NotImplementedError, "int64"),
    ({"target": classes(3)}, ValueError, "target"),
    ({"target": classes(2, 1)}, ValueError, "target"),
    ({"target": classes()}, ValueError, "target"),
    ({"target": classes(2, 3)}, ValueError, "target"),
    ({"target": ones(2)}, ValueError, "target"),
    ({"target": ones(1, 3)}, ValueError, "target"),
    ({"target": classes(2, 5), "input": ones(2, 3, 4)}, ValueError, "target"),
    ({"target": ones(2, dtype=torch.bool)}, TypeError, "target"),
    ({"target": ones(2, 3, dtype=torch.complex64)}, TypeError, "target"),
    ({"target": classes(2, device="meta")}, ValueError, "target"),
    ({"target": ones(2, 3), "ignore_index": 1}, ValueError, "ignore_index"),
    ({"weight": ones(2)}, ValueError, "weight"),
    ({"weight": ones(1, 3)}, ValueError, "weight"),
    ({"weight": classes(3)}, TypeError, "weight"),
    ({"weight": ones(3, device="meta")}, ValueError, "weight"),
    ({"reduction": "average"}, ValueError, "reduction"),
    ({"label_smoothing": -0.1}, ValueError, "label_smoothing"),
    ({"label_smoothing": 1.1}, ValueError, "label_smoothing"),
    ({"label_smoothing": torch.nan}, ValueError, "label_smoothing"),
    ({"target": [0, 1]}, WRONG_TYPE, "target"),
    ({"weight": [1.0, 1.0, 1.0]}, WRONG_TYPE, "weight"),
    ({"ignore_index": 1.5}, WRONG_TYPE, "ignore_index"),
    ({"reduction": None}, WRONG_TYPE, "reduction"),
    ({"average": True}, WRONG_TYPE, "average"),
)
def test_cross_entropy_refuses(change, error, message):
    for call in (ext.cross_entropy, ops.cross_entropy):
        assert_refused(call, {"input": ones(2, 3), "target": classes(2)} | change, error, message)


def assert_internal_op_refuses(op, good, change, error, message):
    op(**good)
    assert_refused(op, good | change, error, message)


@refusals(
    ({"grad": ones(2, 4)}, ValueError, "grad"),
    ({"grad": ones(3)}, ValueError, "grad"),
    ({"grad": classes(2, 3)}, TypeError, "grad"),
    ({"grad": ones(2, 3, device="meta")}, ValueError, "grad"),
    ({"grad": classes(2, 3), "output": classes(2, 3)}, TypeError, "output"),
    ({"input_dtype": torch.int64}, TypeError, "input_dtype"),
    ({"dim": [2]}, IndexError, r"\[-2, 1\]"),
    ({"dim": [1, 1]}, ValueError, "dim"),
    ({"mask": ones(4, dtype=torch.bool)}, ValueError, "mask"),
    ({"mask": ones(3)}, TypeError, "mask"),
    ({"is_causal": True, "grad": ones(3), "output": ones(3)}, ValueError, "is_causal"),
)
def test_the_softmax_backward_op_refuses(change, error, message):
    good = {"grad": ones(2, 3), "output": ones(2, 3), "dim": [-1]}
    good |= {"input_dtype": torch.float32, "log": False}
    assert_internal_op_refuses(ops._softmax_backward, good, change, error, message)


LOSS_ARGUMENTS = {"input": ones(2, 3), "target": classes(2), "weight": None, "ignore_index": -100}
LOSS_ARGUMENTS |= {"reduction": 1, "label_smoothing": 0.0}
LOSS_REFUSALS = [
    ({"input": classes(2, 3)}, TypeError, "int64"),
    ({"target": classes(3)}, ValueError, "target"),
    ({"target": ones(2, dtype=torch.bool)}, TypeError, "target"),
    ({"target": classes(2) * 3}, IndexError, "(?i)target"),
    ({"weight": ones(2)}, ValueError, "weight"),
    ({"weight": ones(3), "classes": 5}, ValueError, "weight"),
    ({"reduction": 3}, ValueError, "reduction"),
    ({"label_smoothing": 2.0}, ValueError, "label_smoothing"),
    ({"first_class": -1}, ValueError, "first_class"),
    ({"first_class": 2, "classes": 4}, ValueError, "first_class|classes"),
]


@refusals(*LOSS_REFUSALS, ({"dtype": torch.int64}, NotImplementedError, "int64"))
def test_the_loss_forward_op_refuses(change, error, message):
    good = LOSS_ARGUMENTS | {"dtype": torch.float32}
    assert_internal_op_refuses(ops._cross_entropy_forward, good, change, error, message)


@refusals(
    *LOSS_REFUSALS,
    ({"grad": ones(2)}, ValueError, "grad"),
    ({"grad": ones(3), "reduction": 0}, ValueError, "grad"),
    ({"grad": ones(device="meta")}, ValueError, "grad"),
    ({"stats": ones(2, 1)}, ValueError, "stats"),
    ({"stats": ones(2, 2, dtype=torch.float16)}, TypeError, "stats"),
    ({"stats": ones(2, 2, device="meta")}, ValueError, "stats"),
    ({"divisor": ones(0)}, ValueError, "divisor"),
)
def test_the_loss_backward_op_refuses(change, error, message):
    good = LOSS_ARGUMENTS | {"grad": ones(), "stats": ones(2, 2), "divisor": ones()}
    assert_internal_op_refuses(ops._cross_entropy_backward, good, change, error, message)


@pytest.mark.parametrize("options", [{"scale": 2.0, "dim": 0}, {"scael": 2.0}], ids=str)
def test_the_op_refuses_a_repeated_or_unknown_keyword(options):
    x = torch.randn(2, 3)
    assert torch.equal(torch.ops.softmax_ext.softmax(x, 1, scale=2.0), ext.softmax(x, 1, scale=2.0))
    with pytest.raises(RuntimeError):
        torch.ops.softmax_ext.softmax(x, 1, **options)


def test_a_numpy_integer_beyond_64_bits_is_named(function):
    dim = pytest.importorskip("numpy").uint64(2**63)
    assert_refused(function, {"input": ones(2, 3), "dim": dim}, ValueError, "^dim .*64-bit")


@pytest.mark.parametrize("value", [2**63, -(2**63) - 1, 10**400], ids=["above", "below", "far"])
def test_an_integer_beyond_64_bits_is_named(function, value):
    softmax, loss = {"input": ones(2, 3)}, {"input": ones(2, 3), "target": classes(2)}
    labelled = {"data": ones(2, 3), "label": classes(2)}
    for call, good, names in [
        (function, softmax, ["dim", "scale"]),
        (ext.cross_entropy, loss, ["ignore_index", "label_smoothing"]),
        (ext.softmax_output, labelled, ["grad_scale", "ignore_label", "smooth_alpha"]),
    ]:
        for name in names:
            assert_refused(call, good | {name: value}, ValueError, f"^{name} .*64-bit")


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
@pytest.mark.parametrize(
    ("layout", "name", "options"),
    [
        (torch.strided, "safe", {"scale": 2.0, "safe": True}),
        (torch.strided, "mask", {"mask": ones(4)}),
        (torch.strided, "dim", {"dim": (1, 2)}),
        (torch.strided, "is_causal", {"is_causal": True}),
        (torch.jagged, "dim", {"dim": (1, 2)}),
        (torch.jagged, "is_causal", {"is_causal": True}),
    ],
    ids=str,
)
def test_what_a_nested_tensor_cannot_take_is_named(function, layout, name, options):
    nested = torch.nested.nested_tensor([ones(3, 4), ones(2, 4)], layout=layout)
    with pytest.raises(NotImplementedError, match=f"nested.* {name}"):
        function(nested, **options)
    with pytest.raises(NotImplementedError, match="input is a nested"):
        ext.cross_entropy(nested, nested)
    with pytest.raises(NotImplementedError, match="data is a nested"):
        ext.softmax_output(nested, nested)
