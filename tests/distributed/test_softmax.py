"""Softmax and log-softmax on DTensors give what one process gives."""

import pytest
import torch
from torch.distributed.tensor import DTensor

import torch_softmax_ext as ext
from tests import reference
from tests.distributed.checks import (
    LINE,
    PAIR,
    SQUARE,
    each_function,
    each_layout,
    on_a_pair,
    placements,
    shard,
    verify_softmax,
)
from tests.distributed.ranks import on_ranks
from tests.support import DTYPES, INF, NAN

# For a tensor of shape SHAPE. Four ranks leave an empty shard of each dim, and no split is even.
SHAPE = (3, 5, 9)
every_kind_of_layout = each_layout(
    *[(PAIR, [dim]) for dim in (None, 0, 1, 2)],
    *[(LINE, [dim]) for dim in (1, 2)],
    *[(SQUARE, splits) for splits in ([0, 2], [2, 1], [2, 2], [None, 2])],
)
split_rows = each_layout((PAIR, [1]), (LINE, [1]))


@every_kind_of_layout
@each_function
@on_ranks
def test_any_dim_is_right_and_keeps_its_placements(mesh, splits, log):
    input = shard(torch.randn(SHAPE), mesh, splits)
    for dim in [0, 1, -1, (2, 0)]:
        output, gradient = verify_softmax(log, input, dim)
        assert output.placements == gradient.placements == placements(splits)


@every_kind_of_layout
@each_function
@on_ranks
def test_masks_and_the_causal_triangle_follow_the_shards(mesh, splits, log):
    input = shard(torch.randn(SHAPE), mesh, splits)
    verify_softmax(log, input, is_causal=True)
    verify_softmax(log, input, 1, is_causal=True, scale=-2)
    verify_softmax(log, input, mask=torch.rand(3, 1, 9) < 0.5, is_causal=True, scale=0.3)
    verify_softmax(log, input, mask=torch.randn(5, 9), is_causal=True, scale=0.3)
    verify_softmax(log, input, mask=shard(torch.rand(5, 1) < 0.5, mesh, [0] * mesh.ndim))


@each_layout((PAIR, [0]), (PAIR, [1]))
@each_function
@on_ranks
def test_hidden_entries_pass_no_nan(mesh, splits, log):
    seen = torch.ones(6, 6).tril().bool()
    input = shard(torch.randn(6, 6).where(seen, NAN), mesh, splits)
    grad = torch.randn(6, 6).where(seen, 1 if log else NAN)
    for masks in [{"mask": seen}, {"is_causal": True, "mask": torch.randn(6)}]:
        _, gradient = verify_softmax(log, input, grad=grad, scale=-1, **masks)
        assert gradient.full_tensor().isfinite().all()


@each_layout((PAIR, [0]), (PAIR, [1]))
@each_function
@on_ranks
def test_every_dtype_rounds_once(mesh, splits, log):
    for dtype in DTYPES:
        input = shard((3 * torch.randn(4, 301)).to(dtype), mesh, splits)
        verify_softmax(log, input)
        verify_softmax(log, input, mask=torch.randn(301).to(dtype), is_causal=True)
        verify_softmax(log, input, -1, torch.float32, scale=0.3)


@split_rows
@each_function
@on_ranks
def test_special_values_in_one_shard_reach_the_whole_row(mesh, splits, log):
    lowest = torch.finfo(torch.float32).min
    rows = [
        [-INF, -INF, -INF, 1, 2],
        [1, -INF, -INF, -INF, -INF],
        [-INF] * 5,
        [NAN, -INF, -INF, -INF, -INF],
        [0, 0, 0, 0, INF],
        [lowest] * 5,
        [-INF, -INF, -INF, -INF, lowest],
        [1e8, 0, 0, 0, 1e8],
        [0, -9, -9, -9, 17],
    ]
    input = shard(torch.tensor(rows), mesh, splits)
    for safe in [False, True]:
        verify_softmax(log, input, safe=safe)


@split_rows
@each_function
@on_ranks
def test_long_rows_keep_the_documented_accuracy(mesh, splits, log):
    input = torch.zeros(2, 2**17)
    input[0, -1], input[1] = 17, torch.randn(2**17)
    verify_softmax(log, shard(input, mesh, splits))
    verify_softmax(log, shard(input.t().contiguous(), mesh, [0]), 0)


@on_a_pair
@on_ranks
def test_split_rows_have_a_typical_error_within_twice_that_of_torch(mesh):
    for length in [16, 1000, 32000]:
        input = torch.randn(32, length)
        exact = reference.softmax(input).value
        ours, stock = ext.softmax(shard(input, mesh, [1])).full_tensor(), input.softmax(-1)
        assert (ours / exact - 1).norm() <= 2 * (stock / exact - 1).norm()


@each_layout((PAIR, [1]), (PAIR, [2]), (SQUARE, [0, 2]))
@pytest.mark.parametrize("is_causal", [False, True])
@on_ranks
def test_plain_scales_and_masks_get_plain_gradients(mesh, splits, is_causal):
    leaves = [torch.randn(shape, dtype=torch.float64) for shape in (SHAPE, (3, 1, 1), (5, 9))]
    input, scale, mask = (leaf.requires_grad_() for leaf in leaves)
    grad = torch.randn_like(input)
    options = {"scale": scale, "mask": mask, "is_causal": is_causal}
    expected = torch.autograd.grad(reference.unfused(input, **options), [scale, mask], grad)
    output = ext.softmax(shard(input, mesh, splits), **options).full_tensor()
    actual = torch.autograd.grad(output, [scale, mask], grad)
    assert not any(isinstance(gradient, DTensor) for gradient in actual)
    torch.testing.assert_close(actual, expected)


@each_layout((PAIR, [0]), (PAIR, [2]))
@on_ranks
def test_shards_are_laid_out_as_the_global_strides_say(mesh, splits):
    input = shard(torch.randn(4, 6, 8), mesh, splits).permute(1, 2, 0)
    options = {"mask": torch.rand(6, 8, 4) < 0.8}
    output, _ = verify_softmax(False, input, **options)
    assert output.is_contiguous() and output.to_local().is_contiguous()
    output, _ = verify_softmax(False, input, memory_format=torch.preserve_format, **options)
    assert output.stride() == input.stride()
    assert output.to_local().stride() == input.to_local().stride()


@on_a_pair
@on_ranks
def test_empty_and_0d_tensors_work(mesh):
    for shape, dim in [((0, 4), 1), ((0, 4), 0), ((4, 0), 1), ((), None)]:
        input = shard(torch.randn(shape), mesh, [dim]).requires_grad_()
        output = ext.softmax(input)
        (gradient,) = torch.autograd.grad(output, input, torch.ones_like(output))
        assert output.to_local().shape == gradient.to_local().shape == input.to_local().shape
        assert (output.to_local() == 1).all()


@each_layout((PAIR, [0]), (PAIR, [1]))
@each_function
@on_ranks
def test_second_derivatives_are_right(mesh, splits, log):
    def curvature(function, input):
        output = function(input.requires_grad_(), scale=0.5)
        (gradient,) = torch.autograd.grad(output.pow(2).sum(), input, create_graph=True)
        return torch.autograd.grad(gradient.pow(2).sum(), input)[0]

    input = torch.randn(4, 6, dtype=torch.float64)
    actual = curvature(ext.log_softmax if log else ext.softmax, shard(input, mesh, splits))
    expected = curvature(lambda x, scale: reference.unfused(x, log=log, scale=scale), input)
    torch.testing.assert_close(actual.full_tensor(), expected)
