"""Every way to write a softmax or a cross-entropy moves onto the package's ops."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.integrations.graphs import Rewritten, aten, check, logits, rewrite_all

pytestmark = pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore:size_average")

MODULES = nn.Softmax(1), nn.Softmax2d(), nn.Softmin(1), nn.LogSoftmax(1)


def test_every_softmax_is_moved():
    def spellings(x):
        return (
            torch.softmax(x, 1),
            torch.softmax(input=x, dim=-2, dtype=torch.float64),
            torch.softmax(x, axis=0),
            x.softmax(-1),
            x.softmax(0, torch.float64),
            F.softmax(x, 1, 3, torch.float64),
            F.softmax(x),
            F.softmin(x, dim=2),
            torch.special.softmax(x, 1),
            torch._softmax(x, 1, False),
            aten.softmax(x, 1),
            aten.softmax.int(x, 1),
            aten._softmax.default(x, 1, False),
            aten._safe_softmax.default(x, 1),
            *(module(x) for module in MODULES[:3]),
        )

    assert check(spellings, logits(2, 3, 4)).ops == ["softmax_ext::softmax"] * 17


def test_every_log_softmax_is_moved():
    def spellings(x):
        return (
            torch.log_softmax(x, 1),
            x.log_softmax(dim=-1, dtype=torch.float64),
            F.log_softmax(x, dim=0),
            F.log_softmax(x),
            torch.special.log_softmax(x, 1),
            torch._log_softmax(x, 1, False),
            aten.log_softmax.int(x, 1),
            aten._log_softmax(x, 1, False),
            MODULES[3](x),
        )

    assert check(spellings, logits(2, 3, 4, 5)).ops == ["softmax_ext::log_softmax"] * 9


def test_a_scalar_is_a_row_of_one():
    assert check(lambda x: (x * 2).softmax(-1), logits()).ops == ["softmax_ext::softmax"]


@pytest.mark.parametrize("shape", [(5,), (4, 5), (4, 5, 3)], ids=str)
def test_every_cross_entropy_is_moved(shape):
    dim = min(1, len(shape) - 1)
    module = nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.2)

    def spellings(x, classes, probabilities, weight):
        return (
            F.cross_entropy(x, classes),
            F.cross_entropy(x, classes, weight, ignore_index=1, reduction="none"),
            F.cross_entropy(input=x, target=probabilities, weight=weight, label_smoothing=0.1),
            F.cross_entropy(x, classes, size_average=False),
            F.cross_entropy(x, classes, reduce=False),
            module(x, classes),
            aten.cross_entropy_loss(x, classes, weight, 2, 1, 0.1),
            F.nll_loss(x.log_softmax(dim), classes, weight, reduction="sum"),
            F.nll_loss(F.log_softmax(x, dim, dtype=torch.float64), classes, ignore_index=0),
        )

    x = logits(*shape)
    rewritten = check(spellings, x, x.argmin(dim), torch.rand(shape), torch.rand(5))
    assert rewritten.ops.count("softmax_ext::_cross_entropy_forward") == 9
    assert not [op for op in rewritten.ops if "log_softmax" in op or "nll" in op]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: F.nll_loss(x.log_softmax(0), t),
        lambda x, t: F.nll_loss(x.softmax(1), t),
        lambda x, t: F.nll_loss(x.log_softmax(1, dtype=torch.bfloat16), t),
        lambda x, t: (y := x.log_softmax(1), F.nll_loss(y, t)),
    ],
    ids=["another dim", "no log", "narrowed", "second user"],
)
def test_a_likelihood_that_is_no_cross_entropy_stays_one(function):
    assert "nll_loss_forward" in check(function, logits(4, 5), torch.tensor([0, 4, 2, 2])).ops


def test_language_model_loss_reads_the_narrow_logits():
    def loss(x, tokens):
        shifted = x.float()[..., :-1, :].contiguous().view(-1, 7)
        return F.cross_entropy(shifted, tokens[..., 1:].reshape(-1), torch.ones(7))

    rewritten = check(loss, logits(2, 4, 7, dtype=torch.bfloat16), torch.randint(7, (2, 4)))
    assert rewritten.fused["input"].dtype == torch.bfloat16
    assert "_to_copy" not in rewritten.ops


def test_logits_may_be_overwritten_between_the_loss_and_its_backward():
    def loss(x, target):
        scores = x + 1
        value = F.cross_entropy(scores, target)
        scores.view(-1).zero_()
        return value

    rewritten = check(loss, logits(4, 5), torch.tensor([0, 4, 2, 2]))
    assert "softmax_ext::_cross_entropy_forward" in rewritten.ops


def test_autocast_dtypes_are_those_of_stock():
    def function(x, mask, target):
        with torch.autocast("cpu", torch.bfloat16):
            scores = x @ x.T
            return (
                (scores * 0.5 + mask).softmax(-1),
                scores.softmax(0),
                F.cross_entropy(scores, target),
            )

    rewritten = check(function, logits(4, 2), torch.randn(4), torch.tensor([0, 3, 2, 2]))
    assert not {"_softmax", "_log_softmax"} & set(rewritten.ops)


def test_the_body_of_a_checkpoint_is_rewritten():
    def function(x):
        return checkpoint(lambda x: (x * 2).softmax(-1), x, use_reentrant=False)

    assert check(function, logits(3, 4)).fused["scale"] == 2


def test_both_branches_of_a_cond_are_rewritten():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.softmax(0), lambda x: x.log_softmax(1), (x,))

    def backend(module, _):
        assert rewrite_all(module).print_readable(print_output=False).count("ops.softmax_ext") == 2
        return module

    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for sign in (1, -1):
        x = sign * torch.rand(3, 4)
        torch.testing.assert_close(compiled(x), function(x.double()).float())


def test_a_custom_backward_is_kept():
    class Straight(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return (x * 2).softmax(-1)

        @staticmethod
        def backward(context, grad):
            return grad * 3

    # Torch 2.11 makes the product an output of the body, so there it cannot be folded.
    scale = None if torch.__version__ < "2.12" else 2
    assert check(lambda x: Straight.apply(x), logits(3, 4)).fused["scale"] == scale


def test_inference_mode_and_empty_tensors():
    def function(x):
        return (x * 2).transpose(0, 2).flatten(1).softmax(1).view(4, 3, 0).transpose(0, 2)

    with torch.inference_mode():
        assert Rewritten(function)(torch.ones(0, 3, 4)).shape == (0, 3, 4)


def test_a_function_that_is_only_named_softmax_is_left_alone():
    @torch.compiler.allow_in_graph
    def softmax(x, dim):
        return x.cumsum(dim)

    assert check(lambda x: softmax(x, 0), logits(3, 4)).ops == ["cumsum"]


def test_a_softmax_under_vmap_stays_right():
    check(lambda x: torch.vmap(lambda row: (row * 2).softmax(0))(x), logits(3, 4))


def test_each_rewrite_is_logged_at_debug_level(caplog):
    def function(x, mask, target):
        return (x * 2 + mask).softmax(-1), F.cross_entropy(x, target)

    with caplog.at_level(logging.DEBUG, "torch_softmax_ext"):
        Rewritten(function)(logits(2, 3), torch.randn(3), torch.tensor([0, 1]))
    records = [record for record in caplog.records if record.name.startswith("torch_softmax_ext")]
    assert {record.levelno for record in records} == {logging.DEBUG}
    for words in ("(scale)", "(added_mask)", "over dims (1,)", "cross_entropy"):
        assert any(words in record.getMessage() for record in records)
