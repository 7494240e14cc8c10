"""What is folded into the op, and what must not be."""

import pytest
import torch
import torch.nn.functional as F

from tests.integrations.graphs import INF, Rewritten, cases, check, logits

ONLY_SOFTMAX = ["softmax_ext::softmax"]


def keep_mask():
    """The first row is hidden altogether."""
    return torch.ones(4, 4, dtype=torch.bool).tril(-1)


@cases(
    product=lambda x: x * -0.25,
    reflected=lambda x: -0.25 * x,
    quotient=lambda x: x / -4,
    function=lambda x: torch.mul(x, other=-0.25),
    method=lambda x: x.div(-4.0),
)
def test_a_scale_is_folded(function):
    rewritten = check(lambda x: function(x).softmax(0), logits(3, 4))
    assert rewritten.ops == ONLY_SOFTMAX
    assert rewritten.fused["scale"] == -0.25


@cases(
    after=lambda x, mask: x * 0.5 + mask,
    before=lambda x, mask: mask + x * 0.5,
    function=lambda x, mask: torch.add(x / 2, mask),
)
@pytest.mark.parametrize("shape", [(2, 1, 4), (2, 4, 4)], ids=str)
def test_a_scale_and_an_added_mask_are_folded(function, shape):
    rewritten = check(lambda x, m: function(x, m).softmax(-1), logits(2, 4, 4), logits(*shape))
    assert rewritten.ops == ONLY_SOFTMAX
    assert rewritten.fused["mask"].shape == shape


@cases(
    masked_fill=lambda x, keep: x.masked_fill(~keep, -INF),
    tensor_fill=lambda x, keep: torch.masked_fill(x, ~keep, torch.tensor(-INF)),
    expanded=lambda x, keep: x.masked_fill((~keep).expand_as(x), -INF),
    where=lambda x, keep: torch.where(keep, x, -INF),
    where_not=lambda x, keep: torch.where(~keep, torch.full((), -INF), x),
    where_method=lambda x, keep: x.where(keep, torch.full_like(x, -INF)),
)
@pytest.mark.parametrize("op", [F.softmax, F.log_softmax])
def test_hiding_is_folded_and_an_empty_row_stays_nan(function, op):
    x, keep = logits(2, 4, 4), keep_mask()
    rewritten = check(lambda x, keep: op(function(x / 2, keep), -1), x, keep)
    assert rewritten.fused["scale"] == 0.5
    assert torch.equal(rewritten.fused["mask"].squeeze(0), keep)
    assert rewritten(x, keep)[:, 0].isnan().all()


@pytest.mark.parametrize("dim", [0, 1])
def test_a_mask_is_folded_along_any_one_dim(dim):
    rewritten = check(lambda x, m: (x * 0.5 + m).softmax(dim), logits(2, 3, 4), logits(3, 4))
    assert rewritten.ops == ONLY_SOFTMAX


@pytest.mark.parametrize("fill", [-1e9, torch.finfo(torch.float32).min, INF, 0.0])
def test_another_fill_value_is_not_a_mask(fill):
    rewritten = check(lambda x, m: x.masked_fill(~m, fill).softmax(-1), logits(4, 4), keep_mask())
    assert rewritten.fused["mask"] is None


@cases(
    second_user=lambda x, m: ((y := x * 2).softmax(-1), y),
    mask_broadcasts_up=lambda x, m: (x[:, :1] + m[:1]).softmax(-1),
    fill_broadcasts_up=lambda x, m: x[0].masked_fill(m > 1, -INF).softmax(-1),
    boolean_added=lambda x, m: (x + (m > 0)).softmax(-1),
    integers_added=lambda x, m: (x + m.long()).softmax(-1),
    alpha=lambda x, m: torch.add(x, m, alpha=2).softmax(-1),
    rounding_mode=lambda x, m: torch.div(x, 0.5, rounding_mode="floor").softmax(-1),
    reciprocal=lambda x, m: (2 / (x.abs() + 1)).softmax(-1),
    divided_by_zero=lambda x, m: (x / 0).softmax(-1),
    tensor_scale=lambda x, m: (x * m[0, 0]).softmax(-1),
    float32_rounding=lambda x, m: (x + m * 1e9).softmax(-1, dtype=torch.float64),
    narrowed_after_scaling=lambda x, m: (x * 3).softmax(-1, dtype=torch.bfloat16),
)
def test_what_does_not_match_is_left_alone(function):
    calls = check(function, logits(4, 4), logits(4, 4)).calls
    fused = [call.arguments for call in calls if call.name in ONLY_SOFTMAX]
    assert fused and all(call["scale"] is None and call["mask"] is None for call in fused)


def test_a_mask_under_a_scale_is_not_pulled_through_it():
    rewritten = check(lambda x, mask: ((x + mask) * 3).softmax(-1), logits(4, 4), logits(4))
    assert rewritten.ops == ["add", *ONLY_SOFTMAX]


def test_a_mask_that_promotes_the_input_promotes_the_result():
    x, mask = logits(4, 4, dtype=torch.bfloat16), logits(4)
    rewritten = check(lambda x, mask: (x * 0.5 + mask).softmax(-1), x, mask)
    assert rewritten.ops == ONLY_SOFTMAX
    assert rewritten.fused["dtype"] == torch.float32


@cases(
    method=lambda x: x.float().softmax(-1),
    to=lambda x: (x.to(torch.float32) * 2).softmax(-1),
    after_scale=lambda x: (x * 2).type(torch.float64).softmax(-1),
)
def test_a_widening_cast_becomes_the_dtype(function):
    rewritten = check(function, logits(3, 4, dtype=torch.bfloat16))
    assert rewritten.ops == ONLY_SOFTMAX
    assert rewritten.fused["input"].dtype == torch.bfloat16


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_cast_that_rounds_is_kept(narrow):
    x = logits(3, 4, dtype=torch.float16 if narrow == torch.bfloat16 else torch.float32)
    assert check(lambda x: x.to(narrow).float().softmax(-1), x).fused["input"].dtype == narrow


def test_a_cast_from_a_type_without_kernels_is_kept():
    def function(x):
        return x.to(torch.float8_e5m2).float().softmax(-1), x.long().float().softmax(-1)

    assert check(function, logits(3, 4, grad=False)).ops.count("_to_copy") == 4


@pytest.mark.parametrize(
    ("source", "wide", "result", "grad", "folded"),
    [
        (torch.bfloat16, torch.float32, torch.bfloat16, False, True),
        (torch.bfloat16, torch.float32, torch.bfloat16, True, False),
        (torch.bfloat16, torch.float32, torch.float16, False, False),
        (torch.float32, torch.float64, torch.float32, False, False),
    ],
    ids=["restores", "needs a gradient", "another dtype", "computes in float64"],
)
def test_a_cast_after_is_folded_only_if_it_restores_the_dtype(source, wide, result, grad, folded):
    x = logits(3, 4, dtype=source, grad=grad)
    rewritten = check(lambda x: x.softmax(-1, dtype=wide).to(result), x)
    assert rewritten.ops == ONLY_SOFTMAX + ["_to_copy"] * (not folded)


def test_asking_for_a_dtype_is_not_a_second_use():
    def function(x):
        scores = x * 0.5
        return scores.float().softmax(-1).type_as(scores)

    rewritten = check(function, logits(3, 4, dtype=torch.bfloat16, grad=False))
    assert (rewritten.fused["scale"], rewritten.fused["dtype"]) == (0.5, torch.bfloat16)


def test_writes_to_a_private_tensor_are_folded():
    def function(x, keep):
        scores = x.sin()
        scores /= 2
        scores.masked_fill_(~keep, -INF)
        return scores.softmax(-1)

    rewritten = check(function, logits(4, 4), keep_mask())
    assert rewritten.fused["scale"] == 0.5
    assert not {"div_", "masked_fill_"} & set(rewritten.ops)


def input_changes_after_scaling(x, mask):
    scores = x * 2
    x[0] = 7
    return scores.softmax(-1)


def alias_changes_after_scaling(x, mask):
    row = x.unbind()[0]
    scores = x * 2
    F.relu(row, True)
    return scores.softmax(-1)


def mask_changes_after_adding(x, mask):
    scores = x + mask
    torch.cumsum(x, 0, out=mask)
    return scores.softmax(-1)


def scores_change_through_a_view(x, mask):
    scores = x * 2
    scores[:, 1].zero_()
    return scores.softmax(-1)


def input_is_written(x, mask):
    x += mask
    return x.softmax(-1)


def written_view_has_a_visible_base(x, mask):
    base = x.sin()
    return base[:2].mul_(2).softmax(-1), base


def fill_value_changes(x, mask):
    fill = torch.full((), -INF)
    fill.zero_()
    return x.masked_fill(mask > 0, fill).softmax(-1)


def shape_changes_afterwards(x, mask):
    scores = x.sin()
    probabilities = scores.softmax(-1)
    return probabilities, scores.unsqueeze_(0), probabilities.unsqueeze_(0)


def source_changes_after_the_cast(x, mask):
    wide = x.double().view(2, 8)
    x.neg_()
    return wide.softmax(-1)


def result_is_written(x, mask):
    probabilities = x.t().softmax(-1).t().contiguous()
    return probabilities.mul_(mask), x


@pytest.mark.parametrize(
    "function",
    [
        input_changes_after_scaling,
        alias_changes_after_scaling,
        mask_changes_after_adding,
        scores_change_through_a_view,
        input_is_written,
        written_view_has_a_visible_base,
        fill_value_changes,
        shape_changes_afterwards,
        source_changes_after_the_cast,
        result_is_written,
    ],
)
def test_writes_keep_their_effect(function):
    assert len(check(function, torch.randn(4, 4), torch.randn(4, 4)).graphs) == 1


def test_nothing_is_folded_across_a_change_of_grad_mode():
    def function(x, mask):
        with torch.no_grad():
            scores = x * 2
        return (scores + mask).softmax(-1)

    assert check(function, logits(4, 4), logits(4)).fused["scale"] is None


def test_a_scale_that_varies_does_not_recompile():
    def function(x, temperature):
        return (x / temperature).softmax(-1)

    rewritten, x = Rewritten(function, dynamic=True), logits(3, 4)
    for temperature in (0.5, 0.7, 2.0):
        torch.testing.assert_close(rewritten(x, temperature), function(x, temperature))
    assert len(rewritten.graphs) == 1
