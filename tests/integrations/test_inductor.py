"""The backend as a user meets it: by name, with its settings, and through Inductor."""

import inspect
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import compile_fx, config

from tests.integrations.graphs import INF, assert_same, check, logits, observe, ops_run_by
from torch_softmax_ext._compiler import backend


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
    def function(x, y, z, keep, target):
        attention = (x / 3).masked_fill(~keep, -INF).softmax(-1)
        columns = y.transpose(0, 2).log_softmax(-1).transpose(0, 2)
        return attention, columns, F.cross_entropy(z, target)

    def inputs(a, b, c):
        tensors = logits(a, b, c), logits(c, b, a).detach().permute(2, 1, 0), logits(a, b, c)
        return (
            *(x.requires_grad_() for x in tensors),
            torch.arange(c) != 1,
            torch.randint(b, (a, c)),
        )

    compiled = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)
    assert_same(compiled, function, inputs(2, 3, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, function, inputs(7, 5, 6))
    ops = ops_run_by(observe, compiled, inputs(7, 5, 6))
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
        torch.compile(lambda x: x.softmax(0), backend=backend, **arguments)(torch.ones(3))
        assert config.get_config_copy() == before
    assert seen == [True]


def test_an_unknown_option_is_named():
    with pytest.raises(RuntimeError, match="no_such_option"):
        torch.compile(torch.sin, backend=backend, options={"no_such_option": 1})(torch.ones(1))


@pytest.mark.skipif(
    "name" not in inspect.signature(torch.compile).parameters, reason="torch.compile takes no name"
)
def test_a_name_reaches_inductor():
    with mock.patch.object(compile_fx, "compile_fx", wraps=compile_fx.compile_fx) as spy:
        compiled = torch.compile(lambda x: x.softmax(0), backend=backend, name="router")
        assert compiled(torch.ones(2)).tolist() == [0.5, 0.5]
    assert spy.call_args.kwargs["compile_region_name"] == "router"


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "use_cpp_fake_tensor"), reason="torch has no C++ fakes"
)
def test_fake_tensors_made_in_cpp_get_the_same_rewrites():
    mask = torch.nn.Parameter(torch.randn(5), requires_grad=False)

    def function(x, y, target):
        rows = torch.vmap(lambda row: row.softmax(0))(y.detach())
        return (x * 2 + mask).softmax(-1), F.cross_entropy(y.float(), target), rows

    def calls():
        torch._dynamo.reset()
        compiled = torch.compile(function, backend=backend)
        assert_same(compiled, function, inputs)
        return [op for op in ops_run_by(compiled, *inputs) if op.startswith("softmax_ext::")]

    inputs = logits(4, 5), logits(4, 5, dtype=torch.bfloat16), torch.tensor([0, 4, 2, 0])
    with torch._dynamo.config.patch(use_cpp_fake_tensor=True):
        ops = calls()
    assert ops == calls()
    assert sorted(ops) == ["softmax_ext::_cross_entropy_forward", "softmax_ext::softmax"]


def test_a_hiding_mask_is_inverted_outside_inductor():
    def attend(x, hidden):
        return x.masked_fill(hidden, -torch.inf).softmax(-1)

    torch._dynamo.reset()
    x, hidden = torch.randn(8, 9, 9), torch.ones(9, 9, dtype=torch.bool).triu(1)
    compiled = torch.compile(attend, backend=backend)
    torch.testing.assert_close(compiled(x, hidden), attend(x, hidden))
    assert "softmax_ext::_invert" in ops_run_by(compiled, x, hidden)
    # Beside fewer logits, the inverted mask would take too much memory.
    torch._dynamo.reset()
    assert "softmax_ext::softmax" not in ops_run_by(compiled, x[:2], hidden)
