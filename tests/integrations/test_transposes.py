"""Transposes are moved through a softmax where that cancels a pair or saves a copy."""

import itertools

import pytest
import torch

import torch_softmax_ext as ext
from tests.integrations.graphs import INF, Rewritten, assert_same, check, logits

SHAPE = (2, 3, 4, 5)
DIMS = range(-4, 4)
PERMUTATIONS = list(itertools.permutations(range(4)))[1:]
every_permutation = pytest.mark.parametrize("order", PERMUTATIONS, ids=str)


def inverse(order):
    return tuple(order.index(dim) for dim in range(len(order)))


def normalize(x, dim):
    """Each dim is met twice: negative in a log-softmax, and positive in a softmax."""
    return x.log_softmax(dim) if dim < 0 else x.softmax(dim)


def negated(results):
    """New tensors. A copy that the caller gets, and may write to, has to stay one in training."""
    return [-result for result in results]


def fused(rewritten):
    return [call.arguments for call in rewritten.calls if call.name.startswith("softmax_ext::")]


def count(rewritten):
    """The transposes that ran, and the copies: explicit, or by the op of a scattered input."""
    transposes = sum(op in ("permute", "transpose", "t") for op in rewritten.ops)
    copies = sum(op in ("clone", "copy_") for op in rewritten.ops)
    for call in rewritten.calls:
        if call.name.startswith("softmax_ext::"):
            input = call.arguments["input"]
            if call.arguments["memory_format"] == torch.preserve_format:
                input = input.permute(input.dim_order())
            copies += not input.is_contiguous()
    return transposes, copies


@every_permutation
def test_a_pair_cancels_and_its_copies_go(order):
    back = inverse(order)
    rewritten = check(
        lambda x: negated(normalize(x.permute(order), d).permute(back).contiguous() for d in DIMS),
        logits(*SHAPE),
    )
    assert count(rewritten) == (0, 0)
    assert [call["dim"] for call in fused(rewritten)] == [[order[dim]] for dim in DIMS]


@every_permutation
def test_a_pair_whose_strides_are_seen_stays(order):
    back = inverse(order)

    def function(x):
        return [x.permute(order).softmax(dim).permute(back) for dim in range(4)]

    assert count(check(function, logits(*SHAPE))) == (8, 4)


@every_permutation
def test_a_lone_transpose_stays_where_moving_it_gains_nothing(order):
    def function(x):
        return [x.permute(order).softmax(dim).view(-1) for dim in range(4)]

    rewritten = check(function, logits(*SHAPE))
    assert count(rewritten) == (4, 4)
    assert rewritten.ops[:2] == ["permute", "softmax_ext::softmax"]


def test_channels_last_needs_no_transpose_and_no_copy():
    x = logits(*SHAPE).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    assert count(check(lambda x: x.permute(0, 2, 3, 1).softmax(-1).permute(0, 3, 1, 2), x)) == (
        0,
        0,
    )


def test_every_spelling_of_a_transpose_cancels():
    def function(x):
        results = (
            x.transpose(1, -1).softmax(-1).transpose(-1, 1),
            torch.swapaxes(x, 0, 2).contiguous().softmax(2).swapdims(2, 0),
            x.movedim(1, -1).softmax(-1).moveaxis(source=3, destination=1),
            x.mT.softmax(-1).mT,
            torch.permute(x, (0, -1, 1, 2)).softmax(1).permute(dims=(0, 2, 3, 1)),
            x.transpose(0, 1).transpose(1, 2).softmax(0).permute(2, 0, 1, 3),
        )
        return negated(result.contiguous() for result in results)

    assert count(check(function, logits(*SHAPE))) == (0, 0)
    assert count(check(lambda x: -x.T.softmax(1).t().contiguous(), logits(3, 4))) == (0, 0)


def test_two_transposes_that_do_not_cancel_merge_if_that_saves_the_copies():
    def function(x):
        return -x.permute(1, 2, 3, 0).softmax(-1).permute(2, 3, 0, 1).contiguous()

    x = logits(5, 2, 3, 4).detach().permute(1, 2, 3, 0).requires_grad_()
    assert count(check(function, x)) == (1, 0)


def test_a_transpose_moves_into_a_matrix_product():
    rewritten = check(lambda x, y: x.t().softmax(-1) @ y, logits(3, 4), logits(3, 5))
    assert rewritten.ops == ["softmax_ext::softmax", "permute", "mm"]


def test_a_later_view_finds_the_strides_that_it_needs():
    def function(x):
        return (x.transpose(0, 2).softmax(1).transpose(0, 2) * 2).transpose(0, 2).view(-1)

    assert count(check(function, logits(2, 3, 4))) == (3, 1)


def test_a_result_that_was_a_copy_may_still_be_written_before_backward():
    rewritten = check(lambda x: -x.t().softmax(-1).t().contiguous().mul_(2), logits(3, 4))
    assert "clone" in rewritten.ops


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mT.softmax(-1).mT.contiguous(),
        lambda x: x.mT.log_softmax(-1).mT.contiguous().view(-1),
        lambda x: x.softmax(-1).to(torch.float32, copy=True),
    ],
    ids=["transposes", "a view of it", "cast"],
)
def test_the_caller_may_write_to_a_result_that_was_a_copy(function):
    rewritten = Rewritten(function)
    assert_same(lambda x: rewritten(x).mul_(2), lambda x: function(x).mul_(2), [logits(2, 3, 4)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: (x + mask.mT).mT.softmax(-1).mT,
        lambda x, mask: (x.mT * 0.5 + mask).softmax(-1).mT,
        lambda x, mask: (x.permute(1, 2, 0) + mask[0, :2]).softmax(0).permute(2, 0, 1),
        lambda x, mask: x.mT.masked_fill(mask > 1, -INF).softmax(-1).mT,
    ],
    ids=["before", "between", "fewer dims", "hiding"],
)
def test_a_mask_is_folded_while_a_pair_cancels(function):
    rewritten = check(lambda *a: -function(*a).contiguous(), logits(2, 3, 4), logits(4, 3))
    assert rewritten.fused["mask"] is not None
    assert rewritten.fused["input"].is_contiguous()
    assert not {"add", "mul", "masked_fill", "clone"} & set(rewritten.ops)


def test_a_transpose_with_a_second_user_stays():
    rewritten = check(lambda x: ((y := x.t()).softmax(0).t().contiguous(), y + 1), logits(3, 4))
    assert count(rewritten)[0] == 2


def test_casts_and_a_scale_fold_on_either_side_of_the_pair():
    def function(x):
        return (x * 0.5).float().mT.softmax(-1).to(x.dtype).mT.contiguous()

    rewritten = check(function, logits(*SHAPE, dtype=torch.bfloat16, grad=False))
    assert rewritten.ops == ["softmax_ext::softmax"]


def test_flatten_softmax_unflatten_is_a_softmax_over_several_dims():
    def function(x):
        return (
            x.flatten(1).softmax(1).view_as(x),
            x.reshape(6, -1).log_softmax(-1).reshape(x.shape),
            x.flatten(1, 2).softmax(1).unflatten(1, (3, 4)),
        )

    dims = [call.arguments["dim"] for call in check(function, logits(*SHAPE)).calls]
    assert dims == [[1, 2, 3], [2, 3], [1, 2]]


def test_a_reshape_that_splits_a_dim_is_not_a_flatten():
    assert check(lambda x: x.view(-1, 10).softmax(1).view(SHAPE), logits(*SHAPE)).fused["dim"] == [
        1
    ]


@every_permutation
def test_a_set_of_dims_is_mapped_through_a_pair(order):
    back = inverse(order)

    def function(x):
        results = [ext.softmax(x.permute(order), (0, -1))]
        for axis in (1, 2):  # ONNX's Softmax before opset 13
            y = x.permute(order)
            results.append(y.flatten(axis).flatten(0, axis - 1).softmax(1).reshape(y.shape))
        return negated(result.permute(back).contiguous() for result in results)

    rewritten = check(function, logits(*SHAPE))
    assert count(rewritten) == (0, 0)
    expected = [sorted(order[::3]), sorted(order[1:]), sorted(order[2:])]
    assert [call["dim"] for call in fused(rewritten)] == expected


def test_transposes_cancel_for_every_size_without_a_recompile():
    def function(x):
        y = x.transpose(0, 2).flatten(1).softmax(1).view(x.shape[::-1]).transpose(0, 2)
        return -y.contiguous()

    rewritten = check(function, logits(2, 3, 4), dynamic=True)
    x = logits(5, 7, 6)
    torch.testing.assert_close(rewritten(x), function(x), check_stride=True)
    assert len(rewritten.graphs) == 1
    assert rewritten.fused["dim"] == [0, 1]
