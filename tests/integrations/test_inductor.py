"""The backend as a user meets it: by name, and through Inductor."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

from tests.integrations.graphs import INF, Rewritten, assert_same, check, logits, ops_run_by


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()


def test_it_is_found_with_no_import():
    script = (
        "import torch; torch.compile(torch.nn.Softmax(0), backend='softmax_ext')(torch.ones(2))"
    )
    script += "; print(torch.ops.softmax_ext.softmax)"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.strip() == "softmax_ext.softmax", run.stderr


def test_training_with_dynamic_shapes_compiles_once():
    def function(x, keep, target):
        attention = (x / 3).masked_fill(~keep, -INF).softmax(-1)
        columns = x.transpose(0, 2).log_softmax(-1).transpose(0, 2)
        scores = x * 2
        loss = F.cross_entropy(scores, target)
        return attention, columns, loss, scores.zero_()

    def inputs(a, b, c):
        return logits(a, b, c), torch.arange(c) != 1, torch.randint(b, (a, c))

    compiled = torch.compile(function, backend="softmax_ext", dynamic=True, fullgraph=True)
    assert_same(compiled, function, inputs(2, 3, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, function, inputs(7, 5, 6))
    ops = ops_run_by(assert_same, compiled, compiled, inputs(7, 5, 6))
    for op in ("softmax", "log_softmax", "_softmax_backward", "_cross_entropy_backward"):
        assert f"softmax_ext::{op}" in ops


def test_a_loss_over_a_number_of_rows_that_depends_on_the_data():
    def function(x, target):
        rows = target.nonzero()[:, 0]
        return F.cross_entropy(x[rows], target[rows]), (x[rows] * 2).t().softmax(0).sum(1)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        rewritten = check(function, logits(4, 5), torch.tensor([0, 4, 2, 0]))
    assert len(rewritten.graphs) == 1


@pytest.mark.parametrize(
    ("arguments", "setting"),
    [
        ({"mode": "max-autotune-no-cudagraphs"}, "max_autotune"),
        ({"options": {"coordinate-descent-tuning": True}}, "coordinate_descent_tuning"),
    ],
    ids=["mode", "options"],
)
def test_settings_reach_inductor_and_do_not_outlive_the_call(arguments, setting):
    seen = []
    with config.patch(post_grad_custom_post_pass=lambda _: seen.append(getattr(config, setting))):
        before = config.get_config_copy()
        torch.compile(lambda x: x.softmax(0), backend="softmax_ext", **arguments)(torch.ones(3))
        assert config.get_config_copy() == before
    assert seen == [True]


def test_an_unknown_option_is_named():
    with pytest.raises(RuntimeError, match="no_such_option"):
        torch.compile(torch.sin, backend="softmax_ext", options={"no_such_option": 1})(
            torch.ones(1)
        )


def attention(scores):
    def function(q, k, v, mask):
        return F.dropout(scores(q @ k.transpose(-2, -1), mask).softmax(-1), 0.1, False) @ v

    return function


def attention_inputs(grad=False):
    return *(logits(2, 4, 8, 16, grad=grad) for _ in range(3)), torch.randn(2, 1, 8, 8)


@pytest.mark.parametrize(
    "scores", [lambda x, _: x * 0.25, lambda x, mask: x / 4 + mask], ids=["plain", "masked"]
)
@torch.no_grad()
def test_inductor_still_fuses_the_attention_that_it_knows(scores):
    compiled, inputs = torch.compile(attention(scores), backend="softmax_ext"), attention_inputs()
    assert_same(compiled, attention(scores), inputs)
    assert any("flash_attention" in op for op in ops_run_by(compiled, *inputs))


@pytest.mark.parametrize(
    "scores",
    [lambda x, mask: x * 0.25 + mask, lambda x, mask: (x / 4).masked_fill(mask > 1, -INF)],
    ids=["multiplied and masked", "filled"],
)
@torch.no_grad()
def test_attention_that_inductor_does_not_fuse_is_rewritten(scores):
    inputs = attention_inputs()
    assert check(attention(scores), *inputs).fused["scale"] == 0.25
    # If Inductor learns one of these forms, `attention.py` must learn to leave it alone.
    fusions = torch._dynamo.utils.counters["inductor"]["fuse_attention"]
    with (
        config.patch(post_grad_custom_pre_pass=stop_compiling),
        pytest.raises(Exception, match="far enough"),
    ):
        torch.compile(attention(scores))(*inputs)
    assert torch._dynamo.utils.counters["inductor"]["fuse_attention"] == fusions


def stop_compiling(_):
    raise RuntimeError("far enough")


@pytest.mark.parametrize(("p", "rewritten"), [(0.0, False), (0.1, True)])
def test_attention_in_training_is_rewritten_on_the_cpu_only_with_dropout(p, rewritten):
    function = Rewritten(lambda q, k, v, _: F.dropout((q @ k.mT / 4).softmax(-1), p=p) @ v)
    function(*attention_inputs(grad=True))
    assert ("softmax_ext::softmax" in function.ops) == rewritten


def test_attention_whose_weights_are_returned_is_rewritten():
    def function(q, k, v, _):
        weights = (q @ k.mT * 0.25).softmax(-1)
        return weights @ v, weights

    assert check(function, *attention_inputs()).fused["scale"] == 0.25


def test_a_hiding_mask_is_inverted_outside_inductor():
    def attend(x, hidden):
        return x.masked_fill(hidden, -torch.inf).softmax(-1)

    torch._dynamo.reset()
    x, hidden = torch.randn(2, 9, 9), torch.ones(9, 9, dtype=torch.bool).triu(1)
    compiled = torch.compile(attend, backend="softmax_ext")
    torch.testing.assert_close(compiled(x, hidden), attend(x, hidden))
    assert "softmax_ext::_invert" in ops_run_by(compiled, x, hidden)
