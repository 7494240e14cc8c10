"""The backend is no worse than Inductor: in results, gradients, errors, memory or attention."""

import random
import re
from collections import Counter
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.exc import InductorError
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from benchmarks.memory import peak_extra_bytes
from tests.integrations.graphs import (
    INF,
    assert_observed_alike,
    autograd_refuses,
    cases,
    duplicate,
    logits,
    observe,
    observe_with_float64,
    ops_run_by,
)
from tests.integrations.programs import generate_between_products
from torch_softmax_ext._compiler import Baseline, backend, rewrite

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def compiled(function, backend):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, dynamic=False)


def rewrites(function, *inputs):
    """How many calls the backend moves onto its ops. No code is generated."""
    moved = []

    def count(module, example_inputs):
        rewrite(module, Baseline(module, example_inputs, {}).admits)
        moved.extend(re.findall(r"ops\.softmax_ext\.[a-z]", module.print_readable(False)))
        return module

    compiled(function, count)(*map(duplicate, inputs))
    return len(moved)


def peak_bytes(function, inputs):
    """The most memory that the forward and backward passes allocate."""
    outputs = tree_leaves(function(*map(duplicate, inputs)))
    incoming = [torch.ones_like(y) for y in outputs if y.requires_grad]
    inputs = list(map(duplicate, inputs))

    def step():
        tracked = [y for y in tree_leaves(function(*inputs)) if y.requires_grad]
        torch.autograd.backward(tracked, incoming)

    return peak_extra_bytes(step, torch.device("cpu"))


def ops_of(function, inputs):
    return Counter(ops_run_by(function, *map(duplicate, inputs)))


def fused_attention(ops):
    return sum(count for op, count in ops.items() if "flash_attention" in op)


def inductor_compiles(function, inputs):
    """With AVX2, torch 2.11 writes invalid C++ for some graphs, which leaves nothing to compare."""
    try:
        observe(compiled(function, "inductor"), inputs)
    except InductorError:
        return False
    return True


def assert_no_worse(function, inputs, eps, elements):
    """Compares the two backends, and returns the ops that each ran: ours, then Inductor's.

    A call may add a few numbers a row and a broadcast mask: under a byte for each of the `elements`
    of its logits, and so less than any tensor of their shape.
    """
    stock = compiled(function, "inductor")
    expected = {False: (observe(stock, inputs), observe_with_float64(function, inputs)[1])}
    with suppress(RuntimeError):  # Autograd refuses a write to an output that it saved.
        exact = observe_with_float64(function, inputs, writes=True)[1]
        expected[True] = observe(stock, inputs, writes=True), exact
    stock_peak, stock_ops = peak_bytes(stock, inputs), ops_of(stock, inputs)

    ours = compiled(function, backend)
    for writes, (theirs, exact) in expected.items():
        assert_observed_alike(observe(ours, inputs, writes=writes), theirs, exact, eps)
    assert peak_bytes(ours, inputs) < stock_peak + elements
    ops = ops_of(ours, inputs)
    assert fused_attention(ops) == fused_attention(stock_ops)
    return ops, stock_ops


@pytest.mark.parametrize(
    "seeds",
    [range(16), pytest.param(range(16, 400), marks=pytest.mark.slow)],
    ids=["few", "many"],
)
def test_generated_graphs(seeds):
    compared = 0
    for seed in seeds:
        print(f"seed {seed}")
        program = generate_between_products(seed)
        function, inputs = program.function(), list(program.inputs.values())
        # A graph with no rewrite is Inductor's own.
        if autograd_refuses(function, inputs) or not rewrites(function, *inputs):
            continue
        if inductor_compiles(function, inputs):
            assert_no_worse(function, inputs, program.eps, inputs[0].numel())
            compared += 1
    assert compared >= len(seeds) // 8


SCORES = {
    "multiplied and masked": lambda x, mask: x * 0.25 + mask,
    "divided and masked": lambda x, mask: x / 4 + mask,
    "multiplied": lambda x, mask: x * 0.25,
    "masked": lambda x, mask: x + mask,
    "filled": lambda x, mask: (x / 4).masked_fill(mask > 2, -INF),
}
BATCH, HEADS, LENGTH, WIDTH = 2, 2, 24, 8


def attention(scores, dropout=0.0, softmax_dtype=None):
    """Attention as transformers writes it, then a head that outweighs its scores, and a loss."""

    def function(q, k, v, mask, head):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        weights = F.softmax(scores(q @ k.mT, mask), -1, dtype=softmax_dtype).to(v.dtype)
        mixed = F.dropout(weights, dropout) @ v
        output = F.linear(mixed.transpose(1, 2).reshape(BATCH, LENGTH, -1), head)
        return output.detach(), output.square().mean()

    return function


def attention_inputs(dtype=F32, grad=False):
    qkv = [logits(BATCH, LENGTH, HEADS, WIDTH, dtype=dtype, grad=grad) for _ in range(3)]
    mask = torch.randn(BATCH, 1, LENGTH, LENGTH, dtype=dtype)
    return [*qkv, mask, torch.randn(16 * HEADS * LENGTH, HEADS * WIDTH, dtype=dtype)]


def compare_attention(scores, dtype, grad, softmax_dtype=None):
    """Asserts that the backend is no worse, and returns whether it took the softmax."""
    function = attention(SCORES[scores], softmax_dtype=softmax_dtype)
    inputs, elements = attention_inputs(dtype, grad), BATCH * HEADS * LENGTH**2
    ops, stock_ops = assert_no_worse(function, inputs, torch.finfo(dtype).eps, elements)
    if softmax_dtype is None and (dtype == F32 or scores != "filled"):
        assert ops["softmax_ext::softmax"] + fused_attention(stock_ops) == 1
    return ops["softmax_ext::softmax"]


@pytest.mark.parametrize(
    ("scores", "dtype", "grad"),
    [
        ("multiplied and masked", F32, False),
        ("divided and masked", BF16, False),
        ("multiplied", F32, True),
        ("filled", F32, True),
    ],
    ids=str,
)
def test_attention_is_rewritten_unless_inductor_fuses_it(scores, dtype, grad):
    compare_attention(scores, dtype, grad)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_generated_attention(seed):
    choose = random.Random(seed).choice
    options = [list(SCORES), [F32, BF16, F16], [False, True], [None, F32]]
    compare_attention(*map(choose, options))


def test_attention_with_dropout_is_rewritten_because_the_cpu_cannot_fuse_it():
    function = attention(SCORES["multiplied"], dropout=0.1)
    assert rewrites(function, *attention_inputs(grad=True)) == 1


def test_inductor_is_asked_with_the_callers_options():
    function, inputs = attention(SCORES["divided and masked"]), attention_inputs()
    assert rewrites(function, *inputs) == 0
    torch._dynamo.reset()
    unfused = torch.compile(function, backend=backend, options={"pattern_matcher": False})
    unfused(*inputs)
    assert "softmax_ext::softmax" in ops_run_by(unfused, *inputs)


def test_only_the_attention_that_inductor_fuses_is_left():
    def function(q, k, v, mask, head):
        first = (q @ k.mT * 0.25).softmax(-1) @ v
        return F.linear(SCORES["filled"](first @ first.mT, mask).softmax(-1) @ first, head)

    qkv = [torch.randn(2, 2, 8, 4) for _ in range(3)]
    assert rewrites(function, *qkv, torch.randn(8, 8), torch.randn(64, 4)) == 1


def divided_in_place(x, small):
    return x.div_(small).softmax(-1)


@cases(
    logits=lambda x, small: (x / small).softmax(-1),
    written_logits=divided_in_place,
    mask=lambda x, small: (x.expand(2, 2) + x[0] / small[0]).softmax(-1),
    loss_logits=lambda x, small: F.cross_entropy(x / small, torch.tensor([1])),
    result=lambda x, small: (x * 4).softmax(-1).log(),
)
def test_float16_is_not_rounded_where_inductor_does_not_round(function):
    inputs = [torch.tensor([[3, 12]], dtype=F16), torch.tensor([[1e-4]], dtype=F16)]
    exact = function(*(x.double() for x in inputs))
    actual = compiled(function, backend)(*inputs)
    torch.testing.assert_close(actual, exact.to(F16), rtol=torch.finfo(F16).eps, atol=0)


def test_the_caller_may_write_to_an_output_before_backward():
    def function(x):
        return x.mT.softmax(-1).mT.contiguous()

    ours, inputs = compiled(function, backend), [logits(2, 3, 4)]
    expected = observe_with_float64(function, inputs, writes=True)
    assert_observed_alike(observe(ours, inputs, writes=True), *expected, torch.finfo(F32).eps)


def test_the_loss_of_a_product_needs_one_tensor_of_logits():
    def function(hidden, weight, target):
        return F.cross_entropy(hidden @ weight.T, target)

    inputs = [logits(64, 4), logits(512, 4), torch.randint(512, (64,))]
    assert peak_bytes(compiled(function, backend), inputs) < 1.25 * 64 * 512 * 4


def returned_logits(x, w, t):
    scores = x @ w
    return F.cross_entropy(scores.float().view(-1, 8), t), scores


@pytest.mark.parametrize(
    ("function", "in_inference", "in_training"),
    [
        (lambda x, w, t: (x * 2 + w[0].detach()).softmax(0), 1, 1),
        (lambda x, w, t: x.mT.softmax(-1).mT.contiguous(), 1, 0),
        (lambda x, w, t: x.softmax(-1) @ w, 1, 0),
        (lambda x, w, t: (x + w[0]).softmax(-1), 1, 0),
        (lambda x, w, t: x[1:].softmax(-1), 1, 0),
        (lambda x, w, t: (x.softmax(0), x.softmax(1)), 2, 0),
        (lambda x, w, t: F.cross_entropy(x, t), 1, 1),
        (lambda x, w, t: F.cross_entropy(x @ w, t), 1, 0),
        (returned_logits, 1, 1),
        (lambda x, w, t: (x @ w).softmax(-1) @ w.repeat(1, 4), 1, 0),
        (lambda x, w, t: ((x @ w).softmax(-1) @ w.repeat(1, 4)).square().sum(), 1, 1),
        (lambda x, w, t: (x @ w).softmax(-1) @ w.repeat(1, 3), 0, 0),
        (lambda x, w, t: ((p := (x @ w).softmax(-1)) @ w.repeat(1, 4), p.sum())[1], 0, 0),
        (lambda x, w, t: (x.view(2, 4, 8) + w[:4].detach().abs()).softmax(-1), 0, 0),
        (lambda x, w, t: (x @ w).softmax(-1), 0, 0),
        (lambda x, w, t: x.sin().softmax(-1), 0, 0),
        (lambda x, w, t: x.log_softmax(-1).gather(1, t[:, None]), 0, 0),
        (lambda x, w, t: x.masked_fill(w > 0, -INF).softmax(-1), 0, 0),
        (lambda x, w, t: F.cross_entropy(x, w.detach().sigmoid()), 0, 0),
        (lambda x, w, t: x.mT.softmax(0), 0, 0),
        (lambda x, w, t: checkpoint(torch.softmax, x.sin(), 1, use_reentrant=False), 0, 0),
    ],
    ids=[
        "an input",
        "a copy that is returned",
        "multiplied",
        "a learned mask",
        "a slice",
        "two gradients",
        "the loss of an input",
        "the loss of a product",
        "the loss of returned logits",
        "before a large product",
        "before a large product and a loss",
        "before a smaller product",
        "before an unused product",
        "a computed mask that is broadcast",
        "a product",
        "a pointwise result",
        "gathered",
        "a computed mask",
        "computed probabilities",
        "strided columns",
        "the input of a body",
    ],
)
def test_a_call_is_rewritten_only_if_it_adds_nothing_to_the_peak(
    function, in_inference, in_training
):
    for grad, expected in ((False, in_inference), (True, in_training)):
        inputs = logits(8, 8, grad=grad), logits(8, 8, grad=grad), torch.arange(8)
        assert rewrites(function, *inputs) == expected
