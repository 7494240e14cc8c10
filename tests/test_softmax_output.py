"""MXNet's SoftmaxOutput: its recorded numbers, and each place where ours departs on purpose."""

import json
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_softmax_ext as ext
from tests.support import DATA, NAN, assert_identical, each_dtype, value_and_gradient

GOLDEN = json.loads((DATA / "softmax_output_golden.json").read_text())
CASES = {case["name"]: case for case in GOLDEN["cases"]}
# Where MXNet is silently wrong, ours raises.
REFUSED = {
    "label_out_of_range": (IndexError, "(?i)label|target"),
    "smoothing_dropped": (ValueError, "smooth_alpha"),
    "options_dropped_for_probability_labels": (ValueError, "normalization|use_ignore|smooth_alpha"),
    "only_first_labels_used": (ValueError, "label"),
}
ACCEPTED = [name for name, case in CASES.items() if case["quirk"] not in REFUSED]


def recorded(case, field, device="cpu"):
    shape = case["label_shape" if field == "label" else "data_shape"]
    return torch.tensor(case[field], device=device).view(shape)


def replay(case, call, device="cpu"):
    """Where MXNet had no head gradient, any must do."""
    data, label = recorded(case, "data", device), recorded(case, "label", device)
    head = recorded(case, "head_gradient", device) if case["head_gradient"] else None
    return value_and_gradient(lambda x: call(x, label), data, head)


def assert_recorded(case, results):
    expected = [recorded(case, "output"), recorded(case, "data_gradient")]
    tolerance = GOLDEN["about"]["suggested_tolerance"]
    torch.testing.assert_close([result.cpu() for result in results], expected, **tolerance)


@pytest.mark.parametrize("name", ACCEPTED)
def test_recorded_cases_are_reproduced(device, name):
    case = CASES[name]
    assert_recorded(case, replay(case, partial(ext.softmax_output, **case["params"]), device))


@pytest.mark.parametrize("name", [n for n in ACCEPTED if CASES[n]["label_kind"] == "index"])
def test_the_module_reproduces_them_from_integer_labels(name):
    case = CASES[name]
    module = ext.SoftmaxOutput(**case["params"])
    assert_recorded(case, replay(case, lambda data, label: module(data, label.int())))


@pytest.mark.parametrize(
    "name", ["rows_out_grad_everything", "channel_ignore_valid", "prob_flatten_rank3"]
)
def test_compiled_calls_reproduce_them(name):
    torch.compiler.reset()
    module = ext.SoftmaxOutput(**CASES[name]["params"])
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_recorded(CASES[name], replay(CASES[name], compiled))


def test_a_flat_label_is_accepted_when_only_the_data_has_become_dynamic():
    torch.compiler.reset()
    module, label = ext.SoftmaxOutput(multi_output=True), torch.randint(3, (2, 12))
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    for data in (torch.randn(2, 3, 3, 4), torch.randn(2, 3, 4, 3)):
        results = [value_and_gradient(partial(f, label=label), data) for f in (compiled, module)]
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ACCEPTED])
def test_cases_that_mxnet_gets_silently_wrong_are_refused(name):
    error, message = REFUSED[CASES[name]["quirk"]]
    with pytest.raises(error, match=message):
        replay(CASES[name], partial(ext.softmax_output, **CASES[name]["params"]))


def test_the_defaults_are_those_of_mxnet():
    case = CASES["rows_defaults"]
    for call in (ext.softmax_output, ext.SoftmaxOutput()):
        assert_recorded(case, replay(case, call))


def test_flatten_mode_takes_one_label_a_row_in_training_and_inference(device):
    data, label = torch.randn(2, 3, 2, 2, device=device), torch.tensor([11, 4], device=device)
    output, gradient = value_and_gradient(lambda x: ext.softmax_output(x, label), data)
    torch.testing.assert_close(output.flatten(1), data.flatten(1).softmax(1))
    torch.testing.assert_close(gradient, output - F.one_hot(label, 12).view_as(data))
    with torch.inference_mode():
        assert_identical(ext.softmax_output(data, label), output)


def test_rank_one_data_has_one_class_a_row():
    assert ext.softmax_output(torch.randn(4), torch.zeros(4)).tolist() == [1] * 4


def test_a_single_smoothed_class_has_a_gradient_of_smooth_alpha():
    call = partial(ext.softmax_output, label=torch.zeros(3), smooth_alpha=0.25)
    assert value_and_gradient(call, torch.randn(3, 1))[1].tolist() == [[0.25]] * 3


def test_labels_and_ignore_label_are_truncated_toward_zero():
    label = torch.tensor([1.9, -0.5, 2.2])
    call = partial(ext.softmax_output, label=label, use_ignore=True, ignore_label=2.7)
    output, gradient = value_and_gradient(call, torch.randn(3, 3))
    torch.testing.assert_close(gradient[:2], output[:2] - torch.eye(3)[[1, 0]])
    assert not gradient[2].any()


def test_an_ignored_row_of_nan_gets_a_zero_gradient(device):
    data, label = torch.randn(2, 5, device=device), torch.tensor([-1, 3], device=device)
    data[0] = NAN
    output, gradient = value_and_gradient(
        lambda x: ext.softmax_output(x, label, use_ignore=True), data
    )
    assert output[0].isnan().all()
    assert not gradient[0].any()


def test_the_head_gradient_is_discarded_even_if_nan():
    call, data = partial(ext.softmax_output, label=torch.tensor([0, 1])), torch.randn(2, 5)
    poisoned = value_and_gradient(call, data, torch.full_like(data, NAN))
    assert_identical(poisoned, value_and_gradient(call, data))


def test_gradients_accumulate_and_the_label_gets_none():
    data, label = torch.randn(2, 3, 5).requires_grad_().unbind()
    data, label = data.detach().requires_grad_(), label.detach().requires_grad_()
    for _ in range(2):
        ext.softmax_output(data, label).sum().backward()
    torch.testing.assert_close(data.grad, 2 * (data.softmax(1) - label))
    assert label.grad is None


@each_dtype
def test_the_gradient_is_that_of_the_cross_entropy(dtype):
    data, label = torch.randn(300, 4, dtype=dtype), torch.randint(-1, 4, (300,))
    options = {"use_ignore": True, "normalization": "valid", "smooth_alpha": 0.15}
    _, gradient = value_and_gradient(lambda x: ext.softmax_output(x, label, **options), data)
    loss = partial(F.cross_entropy, target=label, ignore_index=-1, label_smoothing=0.15 * 4 / 3)
    expected = torch.func.grad(loss)(data.double())
    assert gradient.dtype == dtype
    assert (gradient - expected).abs().max() <= 4 * torch.finfo(dtype).eps * expected.abs().max()


PROBABILITIES = torch.full((2, 3, 4), 0.25)
BAD_CALLS = [
    ("normalization", torch.zeros(2), {"normalization": "mean"}),
    ("smooth_alpha", torch.zeros(2), {"smooth_alpha": 1.5}),
    ("smooth_alpha", torch.zeros(2), {"smooth_alpha": -0.1}),
    ("smooth_alpha", torch.zeros(2, 4), {"smooth_alpha": 0.1, "multi_output": True}),
    ("normalization", PROBABILITIES, {"normalization": "batch"}),
    ("use_ignore", PROBABILITIES, {"use_ignore": True}),
    ("smooth_alpha", PROBABILITIES, {"smooth_alpha": 0.1}),
    ("label", torch.zeros(3), {}),
    ("label", torch.zeros(4, 2), {"multi_output": True}),
    ("label", torch.zeros(6), {"preserve_shape": True}),
]


@pytest.mark.parametrize(("named", "label", "options"), BAD_CALLS)
def test_a_bad_option_or_label_shape_is_named(named, label, options):
    with pytest.raises(ValueError, match=named):
        ext.softmax_output(torch.randn(2, 3, 4), label, **options)


@pytest.mark.parametrize("bad", [-1, 5, -100, NAN])
def test_a_label_out_of_range_is_an_error_unless_ignored(bad):
    call = partial(ext.softmax_output, label=torch.tensor([0, bad]))
    with pytest.raises(IndexError, match=r"(?i)label|target"):
        value_and_gradient(call, torch.randn(2, 5))


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.uint16, torch.float16, torch.bfloat16]
)
def test_a_narrow_label_is_compared_by_its_value(device, dtype):
    data = torch.randn(2, 300, device=device)
    label = torch.tensor([255 if dtype == torch.uint8 else 100, 1], device=device)
    call = partial(ext.softmax_output, use_ignore=True)
    assert_identical(
        *(value_and_gradient(partial(call, label=each), data) for each in (label.to(dtype), label))
    )


def test_a_compiled_call_refuses_a_label_out_of_range():
    torch.compiler.reset()
    with pytest.raises(IndexError, match="label"):
        torch.compile(ext.softmax_output, fullgraph=True)(torch.randn(2, 5), torch.tensor([0, 5]))


def test_flags_may_be_numbers_and_numbers_may_be_numpy_s():
    data, label = torch.randn(2, 3, 4), torch.randint(3, (2, 4))
    plain = {"multi_output": True, "use_ignore": True, "ignore_label": 1.0, "grad_scale": 0.5}
    other = {
        "multi_output": 1,
        "use_ignore": 1,
        "ignore_label": np.int64(1),
        "grad_scale": np.float32(0.5),
    }
    calls = [partial(ext.softmax_output, label=label, **options) for options in (plain, other)]
    assert_identical(*(value_and_gradient(call, data) for call in calls))


each_rule = pytest.mark.parametrize(
    ("label_shape", "options"),
    [
        ((2,), {"normalization": "batch", "smooth_alpha": 0.1}),
        ((2, 4), {"multi_output": True}),
        (
            (2, 3),
            {
                "preserve_shape": True,
                "normalization": "valid",
                "use_ignore": True,
                "ignore_label": 1,
            },
        ),
        ((2, 3, 4), {"grad_scale": 2.0, "out_grad": True}),
    ],
)


@each_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vmap_normalises_each_example_apart(label_shape, options, dtype):
    data, labels = torch.randn(5, 2, 3, 4, dtype=dtype), torch.randint(3, (5, *label_shape))
    call = partial(ext.softmax_output, **options)
    gradient = torch.func.grad(lambda x, label: call(x, label).sum())
    expected = torch.stack(list(map(gradient, data, labels)))
    torch.testing.assert_close(torch.vmap(gradient)(data, labels), expected)
    outside = value_and_gradient(lambda x: torch.vmap(call)(x, labels), data, torch.ones_like(data))
    torch.testing.assert_close(outside[1], expected)
    shared = torch.vmap(gradient, (None, 0))(data[0], labels)
    torch.testing.assert_close(shared, torch.stack([gradient(data[0], each) for each in labels]))


@each_rule
@pytest.mark.parametrize("way", ["op", "export", "inductor", "compiled autograd"])
def test_every_way_to_call_it_keeps_its_gradient(label_shape, options, way):
    torch.compiler.reset()
    data, label = torch.randn(2, 3, 4), torch.randint(3, label_shape)
    module, head = ext.SoftmaxOutput(**options), torch.randn(2, 3, 4)
    call, context = module, nullcontext()
    if way == "op":
        call = partial(torch.ops.softmax_ext.softmax_output, **options)
    elif way == "export":
        call = torch.export.export(module, (data, label)).module()
    elif way == "inductor":
        call = torch.compile(module, fullgraph=True, dynamic=True)
    else:
        context = torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager"))
    expected = value_and_gradient(lambda x: module(x, label), data, head)
    with context:
        torch.testing.assert_close(
            value_and_gradient(lambda x: call(x, label), data, head), expected
        )


def test_forward_mode_gives_the_derivative_of_the_probabilities():
    data, tangent = torch.randn(2, 2, 5, dtype=torch.float64)
    calls = partial(ext.softmax_output, label=torch.tensor([0, 1])), partial(torch.softmax, dim=1)
    torch.testing.assert_close(*(torch.func.jvp(call, (data,), (tangent,)) for call in calls))


@each_dtype
def test_data_of_one_dim_may_be_one_row(dtype):
    call = partial(ext.softmax_output, label=torch.tensor(1), preserve_shape=True)
    assert value_and_gradient(call, torch.zeros(2, dtype=dtype))[1].tolist() == [0.5, -0.5]


def test_a_buffer_of_float_labels_may_be_refilled_before_the_backward_pass():
    data, label = torch.zeros(1, 2, requires_grad=True), torch.ones(1)
    output = ext.softmax_output(data, label)
    label.zero_()
    output.sum().backward()
    assert data.grad.tolist() == [[0.5, -0.5]]


def test_writing_to_the_result_before_the_backward_pass_is_an_error():
    output = ext.softmax_output(torch.zeros(1, 2, requires_grad=True), torch.ones(1))
    with pytest.raises(RuntimeError, match="inplace"):
        output.mul_(2).sum().backward()


def test_second_derivatives_are_those_of_the_cross_entropy():
    data, label = torch.randn(3, 4, dtype=torch.float64), torch.tensor([0, 3, 1])
    expected = torch.func.hessian(partial(F.cross_entropy, target=label, reduction="sum"))(data)

    def total(x):
        return ext.softmax_output(x, label).sum()

    torch.testing.assert_close(torch.autograd.functional.hessian(total, data), expected)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(torch.func.grad(total))(data), expected)
