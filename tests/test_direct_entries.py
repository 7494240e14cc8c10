"""Calls through `torch.ops` mean the same whether or not they take the direct entries."""

import warnings

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import assert_identical

ops = torch.ops.softmax_ext


def test_only_the_packet_chooses_the_overload_for_a_tensor_scale():
    input, scale = torch.randn(2, 5), torch.tensor(2.0)
    assert_identical(ops.softmax(input, -1, scale=scale), ext.softmax(input * 2))
    with pytest.raises(RuntimeError, match="scale"):
        ops.softmax.default(input, -1, scale=scale)


def test_an_optional_argument_with_no_default_is_still_required():
    options = {"ignore_index": -100, "reduction": 1, "label_smoothing": 0.0, "dtype": torch.float32}
    with pytest.raises(RuntimeError, match="weight"):
        ops._cross_entropy_forward.default(torch.randn(2, 5), torch.tensor([0, 1]), **options)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((0,), {"dim": 1}, None),
        ((), {"axis": 1}, "axis"),
        ((0, *[None] * 3, False, *[None] * 3), {}, "argument"),
    ],
    ids=["repeated", "unknown", "one too many"],
)
def test_arguments_that_do_not_fit_are_refused(args, kwargs, message):
    with pytest.raises(RuntimeError, match=message):
        ops.softmax(torch.randn(2, 5), *args, **kwargs)


def test_keywords_come_in_any_order_and_from_any_string():
    input, made = torch.randn(2, 5), "".join(["sca", "le"])
    expected = ext.softmax(input, 0, scale=2)
    assert_identical(ops.softmax(scale=2, input=input, dim=0), expected)
    assert_identical(ops.softmax(input, 0, **{made: 2}), expected)


def test_the_private_ops_agree_with_the_parser():
    input, target = torch.randn(3, 5), torch.tensor([0, -100, 4])
    forward = input, target, None, -100, 1, 0.1, torch.float32
    _, stats, divisor = ops._cross_entropy_forward(*forward)
    backward = torch.tensor(2.0), input, target, None, stats, divisor, -100, 1, 0.1
    for op, arguments in [
        (ops._cross_entropy_forward, forward),
        (ops._cross_entropy_backward, backward),
        (ops._softmax_backward, (input, input.softmax(1), [1], torch.float32, False, 0.5)),
    ]:
        assert_identical(op.default(*arguments), op.default._op.__wrapped__(*arguments))


def test_a_frame_that_the_compiler_skips_calls_an_op_without_a_warning():
    @torch.compiler.disable(recursive=False)
    def skipped(input):
        return ops.softmax.default(input, [1])

    input = torch.randn(2, 5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*Dynamo does not know")
        output = torch.compile(lambda x: skipped(x + 1), backend="eager")(input)
    assert_identical(output, ext.softmax(input + 1, 1))
