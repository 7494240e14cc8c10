"""The loss takes what `F.cross_entropy` takes, and is accurate."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F

import torch_softmax_ext as ext
from tests.support import (
    DTYPES,
    INF,
    NAN,
    assert_identical,
    class_targets,
    each_dtype,
    each_traversal,
    restrided,
    value_and_gradient,
    verify_loss,
)

REDUCTIONS = ["none", "mean", "sum"]
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)
each_target_kind = pytest.mark.parametrize("kind", ["classes", "probabilities"])


def random_target(input, kind):
    if kind == "classes":
        return class_targets(input)
    return torch.randn_like(input).softmax(min(1, input.ndim - 1))


def assert_matches_stock(input, target, **options):
    torch.testing.assert_close(
        value_and_gradient(lambda x: ext.cross_entropy(x, target, **options), input),
        value_and_gradient(lambda x: F.cross_entropy(x, target, **options), input),
        equal_nan=True,
    )


@each_traversal
@each_target_kind
@each_reduction
def test_weights_smoothing_and_ignoring_combine(device, shape, dim, kind, reduction):
    input = torch.randn(shape, device=device) * 3
    target = random_target(input, kind)
    if kind == "classes":
        target.view(-1)[1::3] = -100
    for weight, smoothing in product([None, torch.rand(shape[1], device=device)], [0.0, 0.2]):
        verify_loss(input, target, weight, reduction=reduction, label_smoothing=smoothing)


@each_traversal
@each_dtype
@each_target_kind
def test_every_dtype_is_accurate(device, shape, dim, dtype, kind):
    input = torch.randn(shape, dtype=dtype, device=device) * 10
    target, weight = random_target(input, kind), torch.rand(shape[1], dtype=dtype, device=device)
    verify_loss(input, target, reduction="none")
    verify_loss(input, target, weight, label_smoothing=0.1)


@each_traversal
def test_dtype_acts_as_a_cast_of_the_logits(device, shape, dim):
    for source, dtype in product(DTYPES, DTYPES):
        if source != dtype:
            input = torch.randn(shape, dtype=source, device=device) * 4
            verify_loss(input, class_targets(input), reduction="none", dtype=dtype)


@each_target_kind
@each_reduction
@pytest.mark.parametrize("shape", [(7,), (1, 1), (3, 1, 4), (2, 5, 1, 1), (2, 3, 2, 3, 2)], ids=str)
def test_input_may_be_unbatched_or_of_any_rank(device, kind, reduction, shape):
    input = torch.randn(shape, device=device)
    verify_loss(input, random_target(input, kind), reduction=reduction)


@each_target_kind
@pytest.mark.parametrize("shape", [(2, 128_256), (1, 9_001, 3)], ids=str)
def test_large_vocabularies_are_accurate(device, kind, shape):
    input, weight = torch.randn(shape, device=device) * 3, torch.rand(shape[1], device=device)
    verify_loss(input, random_target(input, kind), reduction="none")
    verify_loss(input, random_target(input, kind), weight, label_smoothing=0.1)


@pytest.mark.large
@each_target_kind
def test_every_small_class_count_is_accurate(device, kind):
    for classes in range(1, 70):
        for shape in [(35, classes), (2, 5, classes)]:
            input = torch.randn(shape, device=device) * 3
            verify_loss(input, random_target(input, kind), reduction="none")


@pytest.mark.large
def test_a_sum_over_a_million_rows_is_accurate(device):
    input = torch.zeros(2**20, 2, device=device)
    verify_loss(input, class_targets(input), torch.full((2,), 0.1, device=device))


@each_traversal
@each_target_kind
def test_smoothing_is_accurate_for_logits_far_from_zero(device, shape, dim, kind):
    input = torch.randn(shape, device=device) + 10_000
    verify_loss(input, random_target(input, kind), reduction="none", label_smoothing=0.5)


@each_traversal
def test_a_confident_right_answer_has_an_accurate_small_loss(device, shape, dim):
    input = torch.randn(shape, device=device)
    target = class_targets(input)
    loss, _ = verify_loss(input.scatter(1, target.unsqueeze(1), 30.0), target, reduction="none")
    assert (loss > 0).all()


@each_traversal
@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_special_logit_affects_its_own_row_alone(device, shape, dim, value):
    input = torch.randn(shape, device=device)
    target = torch.zeros_like(class_targets(input))
    input[0, -1] = value
    loss, _ = verify_loss(input, target, reduction="none")
    assert loss[1:].isfinite().all()
    assert loss[0].isnan().all() == (value != -INF)


@each_traversal
def test_an_impossible_target_has_an_infinite_loss_and_an_empty_row_nan(device, shape, dim):
    input = torch.randn(shape, device=device)
    input[0, 0] = input[1] = -INF
    loss, _ = verify_loss(input, torch.zeros_like(class_targets(input)), reduction="none")
    assert (loss[0] == INF).all()
    assert loss[1].isnan().all()


@each_target_kind
def test_full_smoothing_ignores_the_target(device, kind):
    input = torch.randn(5, 9, device=device)
    loss, _ = verify_loss(input, random_target(input, kind), label_smoothing=1.0)
    torch.testing.assert_close(loss, -input.log_softmax(1).mean())


@pytest.mark.parametrize("ignore_index", [0, 3, -1, 255, 2**40])
def test_ignore_index_may_be_a_class_or_any_other_number(device, ignore_index):
    input = torch.randn(6, 4, device=device)
    target = torch.tensor([0, 1, 2, 3, ignore_index, ignore_index], device=device)
    verify_loss(input, target, torch.rand(4, device=device), ignore_index=ignore_index)


@each_reduction
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_with_every_target_ignored_the_mean_is_nan_and_the_gradient_zero(
    device, reduction, smoothing
):
    input, target = torch.randn(3, 5, device=device), torch.full((3,), -100, device=device)
    loss, gradient = verify_loss(input, target, reduction=reduction, label_smoothing=smoothing)
    assert_identical(loss, torch.full_like(loss, NAN if reduction == "mean" else 0))
    assert_identical(gradient, torch.zeros_like(input))


@each_traversal
def test_an_ignored_row_drops_its_incoming_gradient(device, shape, dim):
    input = torch.randn(shape, device=device)
    target = class_targets(input)
    grad = torch.ones(target.shape, device=device)
    target[0], grad[0] = -100, NAN
    _, gradient = verify_loss(input, target, grad=grad, reduction="none")
    assert not gradient[0].any()


@each_reduction
@each_target_kind
@pytest.mark.parametrize("shape", [(0, 3), (2, 3, 0), (0, 3, 4)], ids=str)
def test_an_empty_batch_is_as_in_torch(device, reduction, kind, shape):
    input = torch.randn(shape, device=device)
    assert_matches_stock(input, random_target(input, kind), reduction=reduction)


def test_uint8_targets_are_as_in_torch(device):
    target = torch.tensor([0, 3, 255], dtype=torch.uint8, device=device)
    assert_matches_stock(torch.randn(3, 4, device=device), target, ignore_index=255)


def test_an_unbatched_target_of_one_element_is_as_in_torch(device):
    input, target = torch.randn(4, device=device), torch.tensor([2], device=device)
    torch.testing.assert_close(ext.cross_entropy(input, target), F.cross_entropy(input, target))


def test_probabilities_need_not_sum_to_one(device):
    verify_loss(torch.randn(3, 70, device=device), torch.rand(3, 70, device=device) * 5)


@pytest.mark.parametrize(
    ("logits", "probabilities"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float32, torch.float64),
    ],
    ids=str,
)
def test_probabilities_of_another_dtype_promote_the_loss_as_in_torch(device, logits, probabilities):
    input = torch.randn(3, 7, dtype=logits, device=device)
    target = random_target(input, "probabilities").to(probabilities)
    dtype = F.cross_entropy(input, target).dtype
    expected, _ = verify_loss(input, target, dtype=dtype)
    torch.testing.assert_close(ext.cross_entropy(input, target), expected)


@each_reduction
def test_probability_targets_and_their_weights_get_gradients(device, reduction):
    input, target = torch.rand(2, 3, 5, 4, dtype=torch.float64, device=device)
    leaves = [input, target, torch.rand(5, dtype=torch.float64, device=device)]
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    ours, stock = (
        torch.autograd.grad(
            call(*leaves, reduction=reduction, label_smoothing=0.1).square().sum(), leaves
        )
        for call in (ext.cross_entropy, F.cross_entropy)
    )
    torch.testing.assert_close(ours, stock)


@each_target_kind
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0), (0, 1, 3, 2), None], ids=str)
def test_every_argument_may_have_any_strides(device, kind, order):
    input = torch.randn(2, 7, 3, 4, device=device)
    target, weight = random_target(input, kind), restrided(torch.rand(7, device=device), step=2)
    grad = restrided(torch.randn(2, 3, 4, device=device), (2, 0, 1))
    input = restrided(input, order, padding=int(order is None), offset=1)
    for view in (target, restrided(target, range(target.ndim)[::-1], step=2)):
        verify_loss(input, view, weight, grad=grad, reduction="none", label_smoothing=0.1)


def test_expanded_logits_and_targets_are_right(device):
    input = torch.randn(1, 70, device=device).expand(4, 70)
    verify_loss(input, torch.tensor(3, device=device).expand(4))
    verify_loss(input, torch.rand(4, 1, device=device).expand(4, 70))


@each_dtype
@each_target_kind
def test_autocast_picks_the_dtype_that_torch_picks(device, dtype, kind):
    input = torch.randn(3, 8, dtype=dtype, device=device)
    target = random_target(input, kind)
    with torch.autocast(device.type):
        loss, stock = ext.cross_entropy(input, target), F.cross_entropy(input, target)
    assert_identical(loss, ext.cross_entropy(input, target, dtype=stock.dtype))


def test_the_op_takes_the_same_arguments_as_the_function():
    input, target, weight = torch.randn(4, 5), torch.tensor([0, 1, 2, 3]), torch.rand(5)
    options = {
        "ignore_index": 1,
        "reduction": "sum",
        "label_smoothing": 0.1,
        "dtype": torch.float64,
    }
    assert_identical(
        torch.ops.softmax_ext.cross_entropy(input, target, weight, **options),
        ext.cross_entropy(input=input, target=target, weight=weight, **options),
    )


@pytest.mark.parametrize("shape", [(4, 5), (4, 131), (4, 5, 19)], ids=str)
@pytest.mark.parametrize("bad", [-1, "classes", 2**32, -(2**63)])
def test_a_target_out_of_range_is_an_error(device, backend, shape, bad):
    if backend == "cuda":
        pytest.skip("a device-side assertion ends the process's use of the GPU; see tests/gpu")
    input = torch.randn(shape)
    target = class_targets(input)
    target.view(-1)[-1] = bad = shape[1] if bad == "classes" else bad
    error, message = (IndexError, str(bad)) if backend == "cpu" else (Exception, "(?i)target")
    with pytest.raises(error, match=message):
        ext.cross_entropy(input, target, torch.ones(shape[1]))


@each_traversal
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_gradient_at_a_nearly_certain_target_keeps_its_digits(device, shape, dim, create_graph):
    logits = torch.randn(shape, device=device)
    target = class_targets(logits)
    logits = logits.scatter(1, target.unsqueeze(1), 30.0).requires_grad_()
    loss = ext.cross_entropy(logits, target, reduction="sum")
    (gradient,) = torch.autograd.grad(loss, logits, create_graph=create_graph)
    others = logits.double().softmax(1).scatter(1, target.unsqueeze(1), 0)
    expected = others.scatter(1, target.unsqueeze(1), -others.sum(1, keepdim=True))
    torch.testing.assert_close(gradient.double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 5, 4)], ids=str)
@pytest.mark.parametrize("learns_input", [True, False])
def test_probabilities_get_their_gradient(device, shape, reduction, learns_input):
    input, target = torch.rand(2, *shape, dtype=torch.float64, device=device)
    weight = torch.rand(5, dtype=torch.float64, device=device)
    input = input.clone().requires_grad_(learns_input)
    options = {"weight": weight, "reduction": reduction, "label_smoothing": 0.2}
    losses = ext.cross_entropy, torch.nn.functional.cross_entropy
    torch.testing.assert_close(
        *(value_and_gradient(partial(f, input, **options), target) for f in losses)
    )


def test_a_probability_at_a_logit_of_minus_infinity_has_a_gradient_only_if_it_counts(device):
    input = torch.tensor([[0, -torch.inf], [0, -torch.inf]], device=device)
    target = torch.tensor([[1, 0], [0.5, 0.5]], device=device, requires_grad=True)
    ext.cross_entropy(input, target, reduction="sum").backward()
    assert target.grad.tolist() == [[0, 0], [0, torch.inf]]
