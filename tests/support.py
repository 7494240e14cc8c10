"""Runs the ops against the reference, and makes the inputs that several test files need."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_softmax_ext as ext
from tests import reference

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INF, NAN = math.inf, math.nan

# The CPU kernels' tuning constants, as they are now.
TUNING = (ROOT / "csrc" / "cpu" / "tuning.h").read_text()
CONSTANTS = {
    name: int(number) << int(shift or 0)
    for name, number, shift in re.findall(r"constexpr \w+ (k\w+) = (\d+)(?: << (\d+))?;", TUNING)
}

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# Short rows, ordinary rows and columns: the traversals that every feature must reach.
each_traversal = pytest.mark.parametrize(
    ("shape", "dim"),
    [((19, 5), 1), ((3, 131), 1), ((2, 37, 19), 1)],
    ids=["narrow", "rows", "columns"],
)


def is_fused(scale, input, dim):
    """Whether a scale is a number, or a constant tensor with one value a row."""
    if not torch.is_tensor(scale):
        return True
    sizes = (1,) * (max(input.ndim, 1) - scale.ndim) + scale.shape
    dims = [dim] if isinstance(dim, int) else dim
    return not scale.requires_grad and all(sizes[each] == 1 for each in dims)


def verify_softmax(function, input, dim=-1, dtype=None, *, grad=None, **options):
    """Checks `ext.softmax` or `ext.log_softmax`, forward and backward, and returns both results."""
    log = function is ext.log_softmax
    input = input.detach().requires_grad_()
    output = function(input, dim, dtype, **options)
    options.pop("memory_format", None)
    assert (output.dtype, output.device) == (dtype or input.dtype, input.device)
    reference.softmax(input, dim, dtype, log=log, **options).check(output)
    grad = torch.randn_like(output) if grad is None else grad
    (gradient,) = torch.autograd.grad(output, input, grad)
    saved = output
    if not is_fused(options.get("scale"), input, dim):  # the output is then saved unrounded
        saved = function(
            input.to(output.dtype), dim, reference.compute_dtype(output.dtype), **options
        )
    expected = reference.softmax_gradient(input, saved, grad, dim, log=log, **options)
    expected.check(gradient)
    return output.detach(), gradient


def verify_loss(input, target, weight=None, *, grad=None, **options):
    """Checks `ext.cross_entropy`, forward and backward, and returns both results."""
    input = input.detach().requires_grad_()
    loss = ext.cross_entropy(input, target, weight, **options)
    assert (loss.dtype, loss.device) == (options.get("dtype") or input.dtype, input.device)
    grad = torch.randn_like(loss) if grad is None else grad
    (gradient,) = torch.autograd.grad(loss, input, grad)
    expected = reference.cross_entropy(input, target, weight, grad=grad, **options)
    expected[0].check(loss)
    expected[1].check(gradient)
    return loss.detach(), gradient


def value_and_gradient(call, input, grad=None):
    """The incoming gradient, if not given, depends only on the shape of the result."""
    input = input.detach().requires_grad_()
    output = call(input)
    if grad is None:
        grad = torch.arange(1, output.numel() + 1).cos().view(output.shape).to(output)
    return output.detach(), torch.autograd.grad(output, input, grad)[0]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def class_targets(input):
    dim = min(1, input.ndim - 1)
    rows = input.shape[:dim] + input.shape[dim + 1 :]
    return torch.randint(input.shape[dim], rows, device=input.device)


def restrided(tensor, order=None, *, step=1, padding=0, offset=0):
    """The same values in other memory, whose gaps hold NaN (or 1) for a stray read to pick up.

    `order` lists the dims from slowest to fastest, `step` is the fastest dim's stride, `padding`
    follows each run of every dim, and `offset` comes before the first element.
    """
    strides, span = [0] * tensor.ndim, step
    for dim in reversed(range(tensor.ndim) if order is None else order):
        strides[dim] = span
        span = span * tensor.shape[dim] + padding
    storage = tensor.new_full((offset + span + 1,), NAN if tensor.is_floating_point() else 1)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


def run_python(*arguments, **environment):
    """Runs Python from the repository's root, asserts that it succeeds, and returns its output."""
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
