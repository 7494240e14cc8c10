"""Derivatives of any order, in reverse and forward mode, and every `torch.func` transform."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import torch_softmax_ext as ext
from tests import reference
from tests.support import INF, assert_identical, value_and_gradient

SHAPE = (2, 3, 4)
_random = partial(torch.rand, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
KEEP = torch.tensor([True, False, True, True])
BIAS, WEIGHT, PROBABILITIES = _random(3, 4), _random(3), _random(SHAPE)
HEADS = _random(2, 1, 1) + 0.5
TARGET = torch.tensor([[0, 2, -100, 1], [1, 1, 0, 2]])


def softmax_pair(log, dim, **options):
    ours = torch.ops.softmax_ext.log_softmax if log else torch.ops.softmax_ext.softmax
    pair = (
        partial(ours, dim=dim, **options),
        partial(reference.unfused, dim=dim, log=log, **options),
    )
    # A hidden entry's log-probability is -inf, which no finite difference survives.
    return [lambda x, call=call: call(x).clamp(min=-1e3) for call in pair]


def loss_pair(target, **options):
    calls = torch.ops.softmax_ext.cross_entropy, F.cross_entropy
    return [partial(call, target=target, **options) for call in calls]


# Each is the raw op and the same thing in stock ops, as functions of a tensor of SHAPE.
PAIRS = {
    "softmax": softmax_pair(False, -1),
    "log_softmax": softmax_pair(True, -1),
    "softmax, other dims": softmax_pair(False, (0, 2)),
    "log_softmax, columns": softmax_pair(True, 1),
    "softmax, masked": softmax_pair(False, -1, scale=-0.7, mask=KEEP, is_causal=True),
    "log_softmax, masked": softmax_pair(True, -1, scale=0.7, mask=BIAS, is_causal=True),
    "softmax, a scale a head": softmax_pair(False, -1, scale=HEADS, mask=KEEP),
    "log_softmax, a scale a column": softmax_pair(True, 0, scale=BIAS),
    "loss": loss_pair(TARGET),
    "loss, unreduced": loss_pair(TARGET, weight=WEIGHT, label_smoothing=0.2, reduction="none"),
    "loss, probabilities": loss_pair(PROBABILITIES, weight=WEIGHT, label_smoothing=0.2),
}
each_pair = pytest.mark.parametrize(("ours", "stock"), PAIRS.values(), ids=PAIRS)


def randn(*shape):
    return torch.randn(shape or SHAPE, dtype=torch.float64)


def scalar(call):
    """A function to a scalar, all of whose derivatives depend on the output."""
    return lambda *inputs: call(*inputs).sin().sum()


def third_order(call, input, vector):
    result = scalar(call)(input.requires_grad_())
    for _ in range(3):
        (gradient,) = torch.autograd.grad(result, input, create_graph=True)
        result = (gradient * vector).sum()
    return gradient


def forward_over_reverse(call, input, vector):
    """Without `create_graph`, so that only a tangent keeps the backward op from running fused."""
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(input.requires_grad_(), vector)
        output = call(dual)
        (gradient,) = torch.autograd.grad(output, dual, output.detach().cos())
        return tuple(forward_ad.unpack_dual(gradient))


TRANSFORMS = {
    "third order": third_order,
    "forward over reverse": forward_over_reverse,
    "grad": lambda f, x, v: func.grad(scalar(f))(x),
    "jvp": lambda f, x, v: func.jvp(f, (x,), (v,)),
    "jvp of jvp": lambda f, x, v: func.jvp(lambda y: func.jvp(f, (y,), (v,))[1], (x,), (v,)),
    "jacrev": lambda f, x, v: func.jacrev(f)(x),
    "jacfwd": lambda f, x, v: func.jacfwd(f)(x),
    "hessian": lambda f, x, v: func.hessian(scalar(f))(x),
    "jacrev of jacfwd": lambda f, x, v: func.jacrev(func.jacfwd(scalar(f)))(x),
    "vmap": lambda f, x, v: func.vmap(f, in_dims=2)(torch.stack([x, v], 2)),
    "vmap of vmap": lambda f, x, v: func.vmap(func.vmap(f))(
        torch.stack([x, v]).expand(3, 2, *SHAPE)
    ),
    "vmap of grad": lambda f, x, v: func.vmap(func.grad(scalar(f)))(torch.stack([x, v])),
    "grad of vmap": lambda f, x, v: func.grad(scalar(func.vmap(f)))(torch.stack([x, v])),
    "functionalize": lambda f, x, v: func.functionalize(lambda y: f(y.clone().mul_(2)))(x),
    "vectorized jacobian": lambda f, x, v: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "checkpoint": lambda f, x, v: value_and_gradient(
        partial(checkpoint, f, use_reentrant=False), x
    ),
}


@each_pair
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.filterwarnings("error:There is a performance drop.*softmax_ext")
def test_transforms_agree_with_stock_ops(ours, stock, transform):
    input, vector = randn(), randn()
    actual, expected = (TRANSFORMS[transform](f, input.clone(), vector) for f in (ours, stock))
    torch.testing.assert_close(actual, expected)


@each_pair
def test_derivatives_agree_with_finite_differences(ours, stock):
    input = randn().requires_grad_()
    assert gradcheck(ours, input, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ours, input, check_fwd_over_rev=True, fast_mode=True)


@each_pair
def test_linearize_agrees_with_jvp(ours, stock):
    input, vector = randn(), randn()
    _, linear = func.linearize(ours, input)
    torch.testing.assert_close(linear(vector), func.jvp(stock, (input,), (vector,))[1])


@pytest.mark.parametrize("transform", ["third order", "hessian", "vmap of grad"])
def test_the_functions_compose_like_the_ops_on_every_back_end(function, device, transform):
    input, vector, target = randn().to(device), randn().to(device), TARGET.to(device)
    stock = getattr(torch, function.__name__)
    actual, expected = (
        TRANSFORMS[transform](lambda x, f=f, g=g: g(f(x, -1), target), input.clone(), vector)
        for f, g in [(function, ext.cross_entropy), (stock, F.cross_entropy)]
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("tensor_scale", [False, True])
def test_masks_and_scales_have_derivatives_of_every_kind(function, tensor_scale):
    inputs = [randn(), randn(2, 1, 4), *([randn(3, 1)] if tensor_scale else [])]
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def call(input, mask, scale=0.7):
        return function(input, scale=scale, mask=mask, is_causal=True).clamp(min=-1e3)

    assert gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_probability_targets_have_derivatives_of_every_kind():
    inputs = [tensor.clone().requires_grad_() for tensor in (randn(), PROBABILITIES, WEIGHT)]
    call = partial(ext.cross_entropy, label_smoothing=0.1)
    assert gradcheck(call, inputs, check_forward_ad=True)
    assert gradgradcheck(call, inputs, fast_mode=True)


def test_class_weights_have_derivatives():
    inputs = [tensor.clone().requires_grad_() for tensor in (randn(), WEIGHT)]
    assert gradcheck(
        lambda input, weight: ext.cross_entropy(input, TARGET, weight, label_smoothing=0.1),
        inputs,
        check_forward_ad=True,
    )


@pytest.mark.parametrize("transform", ["third order", "jvp", "hessian", "forward over reverse"])
def test_empty_and_ignored_rows_of_nan_have_zero_derivatives(function, transform):
    input, keep = randn(), torch.tensor([[True], [False], [True]])
    poisoned = input.masked_fill(~keep, torch.nan)
    target = torch.tensor([0, -100, 1]).expand(2, 3)
    calls = [
        lambda x: function(x, mask=keep).clamp(min=-1e3),
        lambda x: ext.cross_entropy(x.mT, target),
    ]
    for call in calls:
        results = [TRANSFORMS[transform](call, x.clone(), input) for x in (poisoned, input)]
        torch.testing.assert_close(*results)


def test_second_derivatives_of_the_loss_survive_minus_infinity():
    input, target = randn(2, 5), torch.tensor([0, 1])
    input[:, -1] = -INF
    hessian = func.hessian(lambda x: ext.cross_entropy(x, target))
    torch.testing.assert_close(hessian(input)[:, :-1, :, :-1], hessian(input[:, :-1]))


@pytest.mark.parametrize("in_dims", [(0, 0), (None, 0), (1, None), (2, 1)], ids=str)
@pytest.mark.parametrize("option", ["boolean mask", "float mask", "scale"])
def test_vmap_may_batch_the_mask_or_the_scale(function, in_dims, option):
    inputs, extras = randn(5, *SHAPE), randn(5, 4)
    extras = extras > 0 if option == "boolean mask" else extras

    def call(input, extra):
        return value_and_grad(
            partial(function, is_causal=True, **{option.split()[-1]: extra}), input
        )

    assert_vmap_is_a_loop(call, (inputs, extras), in_dims)


@pytest.mark.parametrize(
    "in_dims", [(0, 0, None), (None, 0, None), (1, 0, 0), (None, None, 0)], ids=str
)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 4)], ids=str)
def test_vmap_gives_per_sample_losses_and_gradients(in_dims, reduction, shape):
    classes = torch.randint(3, (5, *shape[:1], *shape[2:]) if len(shape) > 1 else (5,))

    def call(input, target, weight):
        loss = partial(ext.cross_entropy, target=target, weight=weight, reduction=reduction)
        return value_and_grad(partial(loss, label_smoothing=0.1), input)

    for targets in (classes, randn(5, *shape).abs()):
        assert_vmap_is_a_loop(call, (randn(5, *shape), targets, randn(5, 3).abs()), in_dims)


def test_vmap_over_scalars_makes_rows_of_one(function):
    input = randn(5)
    assert_identical(func.vmap(function)(input), function(input[:, None])[:, 0])


def value_and_grad(call, input):
    output, pull_back = func.vjp(call, input)
    return output, pull_back(output.exp())[0]


def assert_vmap_is_a_loop(call, batches, in_dims):
    pairs = list(zip(batches, in_dims, strict=True))
    arguments = [batch[0] if dim is None else batch.movedim(0, dim) for batch, dim in pairs]
    looped = [
        call(*(batch[0 if dim is None else index] for batch, dim in pairs))
        for index in range(len(batches[0]))
    ]
    expected = tuple(map(torch.stack, zip(*looped, strict=True)))
    torch.testing.assert_close(func.vmap(call, in_dims)(*arguments), expected)


@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
def test_tangents_and_graph_gradients_of_16_bit_input_are_computed_in_float32(function, dtype):
    input, vector = torch.randn(2, 4, 300, dtype=torch.bfloat16)
    log = function is ext.log_softmax
    output, tangent = func.jvp(lambda x: function(x, -1, dtype), (input,), (vector,))
    y, v = output.double(), vector.double()
    expected = v - (y.exp() * v).sum(-1, True) if log else y * (v - (y * v).sum(-1, True))
    torch.testing.assert_close(tangent, expected.to(output.dtype))

    output, grad = function(input.requires_grad_(), -1, dtype), vector.to(output.dtype)
    (gradient,) = torch.autograd.grad(output, input, grad, create_graph=True)
    reference.softmax_gradient(input, output, grad, log=log).check(gradient)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_when_gradients_are_off(function, mode):
    input = randn().requires_grad_()
    with mode():
        assert not function(input).requires_grad
        assert not ext.cross_entropy(input, TARGET).requires_grad


def test_overwriting_what_backward_needs_is_an_error(function):
    input, mask = randn().requires_grad_(), KEEP.clone()
    logits, target = input * 1, TARGET.clone()
    output = function(input)
    for result, needed in [
        (output.sum(), output),
        (function(input, mask=mask).sum(), mask),
        (ext.cross_entropy(logits, TARGET), logits),
        (ext.cross_entropy(input, target), target),
    ]:
        needed.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.backward()


def test_softmax_does_not_need_its_input_again(function):
    input = randn()

    def overwriting(x):
        logits = x * 1
        output = function(logits)
        logits.zero_()
        return output

    assert_identical(value_and_gradient(overwriting, input), value_and_gradient(function, input))


@each_pair
def test_backward_frees_what_was_saved(ours, stock):
    output = ours(randn().requires_grad_())
    node = output.grad_fn
    while "Clamp" in node.name():
        node = node.next_functions[0][0]
    output.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        node(torch.ones_like(output))
