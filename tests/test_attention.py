"""The `scale`, `mask`, `is_causal` and `safe` options."""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_softmax_ext as ext
from tests import reference
from tests.support import (
    DTYPES,
    INF,
    NAN,
    assert_identical,
    each_dtype,
    each_traversal,
    restrided,
    value_and_gradient,
    verify_softmax,
)

each_mask_kind = pytest.mark.parametrize("kind", [torch.bool, torch.float32], ids=str)


def random_mask(shape, kind, device):
    keep = torch.rand(shape, device=device) < 0.7
    if kind == torch.bool:
        return keep
    return torch.randn(shape, dtype=kind, device=device).masked_fill(~keep, -INF)


@each_traversal
@pytest.mark.parametrize("scale", [0.3, -1.7, 0, 2, 1e-30])
def test_a_scale_of_any_sign_multiplies_the_logits(function, device, shape, dim, scale):
    verify_softmax(function, torch.randn(shape, device=device) * 10, dim, scale=scale)


def test_a_float64_scale_is_not_rounded_to_float32(function, device):
    verify_softmax(function, torch.randn(3, 70, dtype=torch.float64, device=device), scale=0.1)


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_a_scale_that_turns_minus_infinity_spoils_the_row(function, device, scale):
    input = torch.tensor([[0, -INF], [1, 2]], device=device)
    output, _ = verify_softmax(function, input, scale=scale)
    assert output.isnan().tolist() == [[True, True], [False, False]]


@each_mask_kind
@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_the_scale_comes_before_the_mask(function, device, kind, scale):
    mask = random_mask((5, 70), kind, device)
    verify_softmax(function, torch.randn(5, 70, device=device), scale=scale, mask=mask)


@each_mask_kind
def test_a_mask_broadcasts_along_any_dims(function, device, kind):
    input = torch.randn(2, 3, 4, 9, device=device)
    shapes = [*product(*((1, size) for size in input.shape)), (), (9,), (4, 1), (3, 4, 9)]
    for shape in shapes:
        verify_softmax(function, input, scale=0.3, mask=random_mask(shape, kind, device))


@each_mask_kind
def test_a_mask_may_alternate_broadcast_dims_at_a_high_rank(device, kind):
    mask = random_mask((2, 1, 2, 1, 2, 1, 3, 5), kind, device)
    input = torch.randn(2, 2, 2, 2, 2, 2, 3, 5, device=device)
    verify_softmax(ext.softmax, input, mask=mask, is_causal=True)


@each_mask_kind
@pytest.mark.parametrize("keys", [6, 70])
def test_a_mask_is_read_through_its_strides(function, device, kind, keys):
    input, mask = torch.randn(2, 5, keys, device=device), random_mask((5, keys), kind, device)
    for view in [restrided(mask, (1, 0)), restrided(mask, step=3, padding=1, offset=1)]:
        verify_softmax(function, input, mask=view)
    verify_softmax(function, input, mask=mask[:, :1].expand(2, 5, keys))


@each_dtype
def test_a_mask_of_any_dtype_joins_logits_of_any_dtype(function, device, dtype):
    input = torch.randn(3, 70, dtype=dtype, device=device) * 8
    for kind in [torch.bool, *DTYPES]:
        verify_softmax(function, input, scale=0.3, mask=random_mask((3, 70), kind, device))


@pytest.mark.parametrize(
    ("source", "dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)], ids=str
)
def test_the_cast_comes_before_the_scale_and_the_mask(function, device, source, dtype):
    input = torch.randn(3, 70, dtype=source, device=device) * 8
    mask = random_mask((70,), torch.float32, device)
    verify_softmax(function, input, -1, dtype, scale=0.3, mask=mask)


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (2, 7, 7), (2, 3, 9), (2, 9, 3), (70, 70), (5, 131), (1, 40), (40, 1)],
    ids=str,
)
def test_causal_is_the_lower_triangle_from_the_top_left(function, device, shape):
    input = torch.randn(shape, device=device)
    verify_softmax(function, input, is_causal=True)
    for kind in (torch.bool, torch.float32):
        mask = random_mask(shape[-1:], kind, device)
        verify_softmax(function, input, scale=0.3, mask=mask, is_causal=True)


@each_mask_kind
@pytest.mark.parametrize("dim", [0, 1, 2, (2, 3), (1, 3), (0, 2)], ids=str)
def test_options_work_along_any_dim(function, device, kind, dim):
    input, mask = torch.randn(2, 3, 6, 5, device=device), random_mask((2, 1, 6, 5), kind, device)
    verify_softmax(function, input, dim, scale=0.3, mask=mask)
    verify_softmax(function, input, dim, is_causal=True)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.preserve_format], ids=str)
def test_masks_follow_the_logical_dims_of_a_permuted_input(function, device, memory_format):
    input, mask = torch.randn(3, 6, 5, device=device), random_mask((3, 1, 5), torch.bool, device)
    for order, dim in product([(0, 2, 1), (2, 0, 1), (1, 0, 2)], (1, 2)):
        view = restrided(input, order)
        verify_softmax(function, view, dim, mask=mask, is_causal=True, memory_format=memory_format)


@each_mask_kind
def test_long_rows_are_masked_too(function, device, kind):
    input, mask = torch.randn(2, 70_001, device=device), random_mask((70_001,), kind, device)
    verify_softmax(function, input, scale=0.3, mask=mask)
    verify_softmax(function, input, is_causal=True)


@each_traversal
@pytest.mark.parametrize("poison", [NAN, INF])
def test_hidden_logits_pass_no_nan_and_get_no_gradient(function, device, shape, dim, poison):
    input, mask = torch.randn(shape, device=device), random_mask(shape, torch.bool, device)
    for options in ({"mask": mask}, {"is_causal": True}):
        hidden = ~reference.visible(input, **options)
        poisoned = input.masked_fill(hidden, poison)
        output, gradient = verify_softmax(function, poisoned, dim, scale=0.3, **options)
        assert not output.isnan().any()
        assert gradient.isfinite().all()
        assert not gradient[hidden].any()


@pytest.mark.parametrize("keys", [5, 70])
def test_the_triangle_hides_nan_in_a_float_mask(function, device, keys):
    mask = torch.full((5, keys), NAN, device=device).triu(1)
    output, _ = verify_softmax(function, torch.randn_like(mask), mask=mask, is_causal=True)
    assert not output.isnan().any()


def test_a_float_mask_is_plain_addition_and_hides_no_nan(function, device):
    input, mask = torch.tensor([[NAN, 0], [-INF, 0]], device=device)
    assert function(input, mask=mask).isnan().all()


@each_traversal
def test_softmax_drops_the_incoming_gradient_of_hidden_entries(device, shape, dim):
    input, grad = torch.randn(2, *shape, device=device)
    for options in ({"mask": random_mask(shape, torch.bool, device)}, {"is_causal": True}):
        poisoned = grad.masked_fill(~reference.visible(input, **options), NAN)
        _, gradient = verify_softmax(ext.softmax, input, dim, grad=poisoned, **options)
        assert gradient.isfinite().all()


def test_log_softmax_keeps_the_incoming_gradient_of_hidden_entries_in_the_row_sum(device):
    input, grad = torch.tensor([[0.0, 0, 0], [0, 0, 4]], device=device)
    _, gradient = verify_softmax(ext.log_softmax, input, grad=grad, mask=grad == 0)
    assert gradient.tolist() == pytest.approx([-2, -2, 0])


@each_traversal
@pytest.mark.parametrize(
    ("masking", "safe", "is_safe"),
    [
        ("none", None, False),
        ("none", True, True),
        ("boolean", None, True),
        ("boolean", False, False),
        ("float", None, True),
        ("float", False, False),
        ("causal", None, True),
        ("causal", False, False),
    ],
)
def test_safe_decides_what_an_empty_row_gives(function, device, shape, dim, masking, safe, is_safe):
    input, bias = torch.randn(shape, device=device), torch.zeros(shape, device=device)
    bias[0] = -INF
    options = {
        "none": {},
        "boolean": {"mask": bias == 0},
        "float": {"mask": bias},
        "causal": {"is_causal": True},
    }[masking]
    if "mask" not in options:
        input += bias
    output, gradient = verify_softmax(function, input, dim, safe=safe, **options)
    empty = -INF if function is ext.log_softmax else 0
    assert_identical(output[0], torch.full_like(input[0], empty if is_safe else NAN))
    assert not (is_safe and gradient[0].any())


@pytest.mark.parametrize(("queries", "keys"), [(6, 6), (4, 9), (9, 4)])
@pytest.mark.parametrize("masking", ["causal", torch.bool, torch.float32], ids=str)
def test_attention_agrees_with_scaled_dot_product_attention(device, queries, keys, masking):
    query, (key, value) = torch.randn(2, 3, queries, 8), torch.randn(2, 2, 3, keys, 8)
    is_causal, mask = masking == "causal", None
    if not is_causal:
        mask = random_mask((2, 1, queries, keys), masking, "cpu")
        mask[0, 0, 1] = False if masking == torch.bool else -INF

    def ours(query):
        scores = (query @ key.mT).to(device)
        on_device = None if is_causal else mask.to(device)
        return ext.softmax(scores, scale=0.3, mask=on_device, is_causal=is_causal).cpu() @ value

    def fused(query):
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=0.3
        )

    torch.testing.assert_close(value_and_gradient(ours, query), value_and_gradient(fused, query))


@each_dtype
@pytest.mark.parametrize("shape", [(), (3, 1, 1), (9,)], ids=str)
def test_a_tensor_scale_broadcasts_and_is_applied_in_the_compute_dtype(
    function, device, dtype, shape
):
    input = torch.randn(3, 4, 9, dtype=dtype, device=device) * 8
    scale = torch.randn(shape, dtype=dtype, device=device)
    verify_softmax(function, input, scale=scale, mask=random_mask((4, 9), torch.bool, device))


@pytest.mark.parametrize("dim", [-1, 1])
@pytest.mark.parametrize("scale", [0.3, "tensor"])
def test_a_float_mask_and_a_tensor_scale_get_their_gradients(function, device, dim, scale):
    def leaf(*shape):
        return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)

    input, mask = leaf(2, 5, 5), leaf(2, 1, 5)
    leaves = [input, mask]
    if scale == "tensor":
        leaves.append(scale := leaf(5, 1))
    options = {"scale": scale, "mask": mask, "is_causal": True}
    grad = torch.randn_like(input)
    unfused = reference.unfused(input, dim, log=function is ext.log_softmax, **options)
    torch.testing.assert_close(
        torch.autograd.grad(function(input, dim, **options), leaves, grad),
        torch.autograd.grad(unfused, leaves, grad),
    )


def test_a_float32_mask_beside_16_bit_logits_gets_a_float32_gradient(function, device):
    input = torch.randn(4, 70, dtype=torch.bfloat16, device=device)
    mask, grad = torch.randn(4, 70, device=device), torch.randn_like(input)
    output, gradient = value_and_gradient(lambda m: function(input, scale=0.3, mask=m), mask, grad)
    assert gradient.dtype == torch.float32
    log = function is ext.log_softmax
    reference.softmax_gradient(mask, output, grad, log=log).check(gradient)


def test_hidden_nan_and_empty_rows_do_not_reach_a_tensor_scale(function, device):
    input, mask = torch.randn(4, 6, device=device), random_mask((4, 6), torch.bool, device)
    mask[0] = False
    scale = torch.tensor(0.7, device=device)
    clean, poisoned = (
        value_and_gradient(lambda s, x=x: function(x, scale=s, mask=mask, is_causal=True), scale)
        for x in (input, input.masked_fill(~reference.visible(input, mask, True), NAN))
    )
    assert clean[1].isfinite()
    assert_identical(poisoned, clean)


@each_mask_kind
def test_options_accept_empty_and_0d_input(function, device, kind):
    for shape in [(0, 3), (3, 0)]:
        input, mask = torch.empty(shape, device=device), random_mask(shape, kind, device)
        results = value_and_gradient(lambda x, m=mask: function(x, mask=m, is_causal=True), input)
        assert [result.shape for result in results] == [shape, shape]
    verify_softmax(function, torch.randn((), device=device), mask=random_mask((), kind, device))


def test_logits_of_minus_infinity_add_nothing_to_the_gradient_of_a_scale(device):
    scale = torch.tensor(2.0, device=device, requires_grad=True)
    logits = torch.tensor([1, 2, -torch.inf], device=device)
    (with_them,) = torch.autograd.grad(ext.softmax(logits, scale=scale)[0], scale)
    (without,) = torch.autograd.grad((logits[:2].double() * scale).softmax(0)[0], scale)
    torch.testing.assert_close(with_them, without)


def test_they_add_nothing_under_vmap_either():
    scales = torch.tensor([2.0, 0.5], requires_grad=True)
    logits = torch.tensor([1, 2, -torch.inf])
    first = torch.vmap(lambda scale: ext.softmax(logits, scale=scale)[0])(scales)
    without = (logits[:2].double() * scales[:, None]).softmax(1)[:, 0]
    torch.testing.assert_close(*(torch.autograd.grad(p.sum(), scales) for p in (first, without)))


@each_dtype
def test_a_scale_of_one_element_means_the_same_learned_or_not(function, dtype):
    input, scale = torch.randn(3, 40, dtype=dtype) * 8, torch.tensor([0.3], dtype=torch.float64)
    for each in (scale, scale.clone().requires_grad_()):
        verify_softmax(function, input, scale=each, is_causal=True)
        with torch.no_grad():
            assert function(input, scale=each).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", [None, torch.bool, torch.float32], ids=str)
@pytest.mark.parametrize("poisoned", [False, True])
def test_a_learned_scale_beside_16_bit_logits_has_float32_s_derivatives(
    function, dtype, kind, poisoned
):
    input, grad = torch.randn(2, 3, 6, 6).to(dtype)
    if poisoned:
        input[:, 0, 3], input[:, 4, 1] = NAN, -torch.inf
    mask = None if kind is None else random_mask((6, 6), kind, "cpu")
    leaves = [input.clone(), torch.tensor([0.7]), *[mask] * (kind is torch.float32)]
    input, scale, *_ = leaves = [leaf.requires_grad_() for leaf in leaves]

    def derivatives(x):
        output = function(x, scale=scale, mask=mask, is_causal=True)
        first = torch.autograd.grad(output, leaves, grad.to(output), retain_graph=True)
        (slope,) = torch.autograd.grad(output, scale, grad.to(output), create_graph=True)
        return first, slope, torch.autograd.grad(slope, scale)

    torch.testing.assert_close(derivatives(input), derivatives(input.float()))


def test_a_float_mask_may_be_refilled_before_the_backward_pass_of_a_learned_scale():
    input, mask = torch.randn(3, 6, dtype=torch.bfloat16), torch.randn(6)
    scale = torch.tensor(0.7, requires_grad=True)
    first, second = (ext.softmax(input, scale=scale, mask=mask)[0, 0] for _ in range(2))
    expected = torch.autograd.grad(first, scale)
    mask.zero_()
    assert_identical(torch.autograd.grad(second, scale), expected)


@pytest.mark.parametrize(
    ("shape", "dim"), [((), 0), ((0, 3), 1), ((4, 5, 6), 1), ((4, 5, 6), (0, 2))], ids=str
)
@pytest.mark.parametrize("way", ["plain", "checkpoint", "batched", "compiled autograd"])
def test_a_learned_scale_suits_any_shape_and_backward_pass(function, shape, dim, way):
    torch.compiler.reset()
    input = restrided(torch.randn(shape, dtype=torch.bfloat16), step=2).requires_grad_()
    scale, grad = torch.tensor(0.7, requires_grad=True), torch.randn_like(input)
    call = partial(function, dim=dim, scale=scale, memory_format=torch.preserve_format)
    expected = torch.autograd.grad(call(input.float()), (input, scale), grad.float())

    output = checkpoint(call, input, use_reentrant=False) if way == "checkpoint" else call(input)
    backward = partial(torch.autograd.grad, output, (input, scale))
    if way == "batched":
        actual = [each[1] for each in backward(torch.stack([-grad, grad]), is_grads_batched=True)]
    elif way == "compiled autograd":
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            actual = backward(grad)
    else:
        actual = backward(grad)
    torch.testing.assert_close(tuple(actual), expected)
