"""What each call allocates beyond its results."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import torch_softmax_ext as ext
from benchmarks.memory import peak_extra_bytes
from tests.support import class_targets, restrided, run_python

pytestmark = pytest.mark.large

# Statistics and scratch. Every input below is several times this size.
SLACK = 2**20
SHAPE = (2, 8, 384, 512)


@pytest.fixture(autouse=True)
def _one_thread(set_threads):
    set_threads(1)


def assert_allocates_only_its_results(call, input):
    """Forward allocates the output, and backward the gradient."""
    output = call(input.requires_grad_())
    grad = torch.ones_like(output)
    assert peak_extra_bytes(lambda: call(input), input.device) <= output.nbytes + SLACK
    backward = partial(torch.autograd.grad, output, input, grad)
    assert input.nbytes <= peak_extra_bytes(backward, input.device) <= input.nbytes + SLACK


@pytest.mark.parametrize("dim", [-1, 0, 2, (1, 2), (2, 3)], ids=str)
@pytest.mark.parametrize("dtype", [None, torch.float32], ids=str)
def test_no_dim_of_a_contiguous_tensor_and_no_widening_costs_a_copy(function, device, dim, dtype):
    input = torch.randn(SHAPE, dtype=torch.bfloat16, device=device)
    assert_allocates_only_its_results(partial(function, dim=dim, dtype=dtype), input)


@pytest.mark.parametrize(
    ("order", "dim"), [((0, 2, 3, 1), 1), ((0, 1, 3, 2), 2), ((0, 1, 3, 2), 3)]
)
def test_preserve_format_copies_nothing(function, device, order, dim):
    input = restrided(torch.randn(SHAPE, device=device), order)
    call = partial(function, dim=dim, memory_format=torch.preserve_format)
    assert_allocates_only_its_results(call, input)


@pytest.mark.parametrize("kind", [torch.bool, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 1, 1, 512), (384, 512), SHAPE], ids=str)
def test_a_mask_is_never_expanded_or_converted(device, kind, shape):
    mask = torch.ones(shape, dtype=kind, device=device)
    call = partial(ext.softmax, scale=0.3, mask=mask, is_causal=True)
    assert_allocates_only_its_results(call, torch.randn(SHAPE, dtype=torch.bfloat16, device=device))


@pytest.mark.parametrize("shape", [(), (8, 1, 1), (2, 8, 384, 1)], ids=str)
def test_a_scale_with_one_value_a_row_costs_no_copy(function, device, shape):
    call = partial(function, scale=torch.rand(shape, dtype=torch.bfloat16, device=device))
    assert_allocates_only_its_results(call, torch.randn(SHAPE, dtype=torch.bfloat16, device=device))


@pytest.mark.parametrize("shape", [(64, 32_000), (200_000, 8), (2, 21, 128, 256)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_loss_needs_little_more_than_its_gradient(device, shape, dtype):
    input = torch.randn(shape, dtype=dtype, device=device, requires_grad=True)
    target = class_targets(input)
    loss = partial(ext.cross_entropy, input, target, dtype=torch.float32, label_smoothing=0.1)
    assert peak_extra_bytes(loss, device) <= 0.05 * input.nbytes + 16 * target.numel() + 2**16
    step = peak_extra_bytes(lambda: torch.autograd.grad(loss(), input), device)
    assert step <= 1.05 * input.nbytes + 16 * target.numel()


def saved_for_backward(call):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return call(), saved


def test_softmax_saves_only_its_output(function):
    input = torch.randn(4, 9, dtype=torch.bfloat16, requires_grad=True)
    output, saved = saved_for_backward(lambda: function(input, -1, torch.float32, scale=0.3))
    assert [tensor.data_ptr() for tensor in saved] == [output.data_ptr()]


def test_the_loss_saves_its_arguments_and_two_numbers_a_row():
    input = torch.randn(40, 90, dtype=torch.bfloat16, requires_grad=True)
    target = class_targets(input)
    _, saved = saved_for_backward(lambda: ext.cross_entropy(input, target, dtype=torch.float32))
    others = [t for t in saved if t.data_ptr() not in (input.data_ptr(), target.data_ptr())]
    assert len(saved) - len(others) == 2
    assert sum(tensor.numel() for tensor in others) <= 2 * 40 + 1  # and the mean's divisor


# Scratch that bypasses torch's allocator shows only in the resident size, of a fresh process.
RESIDENT_GROWTH = """
import resource, torch, torch_softmax_ext as ext

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

torch.set_num_threads(2)
input = torch.ones(2**24, dtype=torch.bfloat16)
ext.softmax(input[: 2**17])
before = peak()
for length in (2**24, 2**19, 2**10, 4):
    ext.softmax(input.view(-1, length))
    ext.log_softmax(input.view(-1, length))
print(peak() - before - input.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size in Linux's units")
def test_scratch_for_long_rows_stays_within_a_few_megabytes_a_thread():
    # A fixed threshold makes glibc return each output, which it would otherwise learn to keep.
    growth = run_python("-c", RESIDENT_GROWTH, MALLOC_MMAP_THRESHOLD_="131072")
    assert int(growth) <= 2 * 4 * 2**20


HUGE_PAGE_ADVICE = """
import re, torch, torch_softmax_ext as ext

def advised():
    smaps = open("/proc/self/smaps").read()
    mappings = re.findall("(?ms)^Size: +([0-9]+).*?^VmFlags:(.*?)$", smaps)
    return sum(int(size) for size, flags in mappings if "hg" in flags.split())

input, before, during = torch.ones(2048, 1024), advised(), []
for _ in range(5):  # malloc maps the first result, and then learns to use its heap
    output = ext.softmax(input)
    during.append(advised() - before)
    del output
print(during[0], advised() - before)
"""


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages"
)
def test_the_advice_to_use_huge_pages_goes_with_the_result():
    during, after = map(int, run_python("-c", HUGE_PAGE_ADVICE).split())
    assert during >= 6 * 1024
    assert after == 0
