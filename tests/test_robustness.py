"""Threads, forks, failed allocations, leaks and tensors beyond 2^31 elements."""

import gc
import math
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import torch_softmax_ext as ext
from tests import reference
from tests.support import assert_identical, class_targets, run_python, value_and_gradient


def training_step(input):
    target = input.argmin(1)
    return value_and_gradient(
        lambda x: ext.cross_entropy(ext.softmax(x, 1, is_causal=True) + ext.log_softmax(x), target),
        input,
    )


def test_many_python_threads_may_call_at_once():
    shapes = [(3, 5), (64, 1000), (2, 70_000), (2, 21, 500), (5000, 3), (1, 3000, 5)]
    inputs = [torch.randn(shape) for shape in shapes]
    expected = [training_step(input) for input in inputs]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(training_step, inputs * 16))
    assert_identical(results, expected * 16)


SMALL_STACK = """
import threading, torch, torch_softmax_ext as ext
from tests.support import class_targets, value_and_gradient

def run():
    for shape in [(5000, 3), (2, 21, 500), (1, 3000, 5), (70, 9, 3), (64, 197), (2, 70_000)]:
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            for x in (torch.randn(shape, dtype=dtype), torch.randn(shape[::-1], dtype=dtype).T):
                mask, target, weight = x > -1, class_targets(x), torch.rand(shape[1])
                for call in [
                    lambda x: ext.softmax(x, 1),
                    lambda x: ext.softmax(x, 1, scale=2.0, mask=mask.float()),
                    lambda x: ext.log_softmax(x, 1, mask=mask, is_causal=True),
                    lambda x: ext.cross_entropy(x, target),
                    lambda x: ext.cross_entropy(x, target, weight, label_smoothing=0.1),
                    lambda x: ext.cross_entropy(x, mask.float(), weight),
                ]:
                    value_and_gradient(call, x)
    print("done")

run()  # imports and sets up what torch does lazily
threading.stack_size(128 << 10)
for threads in (1, 2):
    thread = threading.Thread(target=lambda: (torch.set_num_threads(threads), run()))
    thread.start()
    thread.join()
"""


def test_a_thread_with_a_small_stack_may_call():
    assert run_python("-W", "ignore", "-c", SMALL_STACK).split() == ["done"] * 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_data_loader_workers_may_call_after_the_parent_used_threads(set_threads):
    set_threads(2)
    inputs = list(torch.randn(4, 2, 70_000))
    expected = [ext.softmax(input) for input in inputs]
    loader = DataLoader(
        inputs,
        batch_size=None,
        collate_fn=ext.softmax,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert_identical(list(loader), expected)


def test_a_failed_allocation_is_a_clean_error(function):
    petabytes = torch.zeros(1, 1).expand(2**49, 2)
    with pytest.raises(RuntimeError, match="allocate"):
        function(petabytes)
    with pytest.raises(RuntimeError, match="allocate"):
        ext.cross_entropy(petabytes, petabytes)
    assert ext.softmax(torch.zeros(2)).tolist() == [0.5, 0.5]


def test_a_bad_target_on_a_worker_thread_is_a_clean_error(set_threads):
    set_threads(2)
    input = torch.randn(1000, 500)
    target = class_targets(input)
    target[-1] = 500
    with pytest.raises(IndexError, match="500"):
        ext.cross_entropy(input, target)


def test_dropping_a_result_frees_its_graph_without_the_cycle_collector(function):
    input, mask = torch.randn(3, 5, requires_grad=True), torch.randn(5) > 0
    target = class_targets(input)
    gc.disable()
    try:
        output = function(input, mask=mask)
        loss = ext.cross_entropy(output, target)
        storages = [weakref.ref(t.untyped_storage()) for t in (input, mask, target, output, loss)]
        del input, mask, target, output, loss
        assert [storage() for storage in storages] == [None] * 5
    finally:
        gc.enable()


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_calls():
    input, mask = torch.randn(4, 8, requires_grad=True), torch.randn(8) > 0
    target = class_targets(input)

    def resident_bytes_after(rounds):  # of five calls
        for index in range(rounds):
            output = ext.softmax(input, (0, 1), scale=0.3, mask=mask) + ext.log_softmax(input, 0)
            ext.cross_entropy(output, target, reduction="sum").backward()
            torch.ops.softmax_ext.softmax(input.detach(), -1)
            ext.softmax(input.detach())
            if index % 20 == 0:  # an exception costs as much as many calls
                with pytest.raises(IndexError):
                    ext.softmax(input, 2)
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident_bytes_after(10_000)
    assert resident_bytes_after(200_000) - before < 2**21


def huge_input(shape, device):
    """Zeros, but for the last few thousand elements of the last row or column. It takes 4 GB."""
    assert math.prod(shape) > 2**31
    input = torch.zeros(shape, dtype=torch.bfloat16, device=device)
    input.view(-1)[-5000:] = torch.randn(5000) * 3
    return input


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "last"),
    [
        ((2**21 + 9, 1024), (slice(-9, None),)),
        ((2**28 + 900, 8), (slice(-900, None),)),
        ((1, 33, 2**26 + 3), (..., slice(-6000, None))),
    ],
    ids=["rows", "narrow", "columns"],
)
def test_more_than_2_to_the_31_elements_are_right_to_the_last(device, shape, last):
    input = huge_input(shape, device).requires_grad_()
    output = ext.softmax(input, 1)
    reference.softmax(input[last], 1).check(output[last])
    (gradient,) = torch.autograd.grad(output, input, input.detach())
    reference.softmax_gradient(input[last], output[last], input[last], 1).check(gradient[last])


@pytest.mark.slow
@pytest.mark.large
def test_the_loss_of_more_than_2_to_the_31_elements_is_right_to_the_last(device):
    input = huge_input((2**16 + 2, 2**15), device)
    target, ones = class_targets(input), torch.ones(len(input), device=device)
    loss = partial(ext.cross_entropy, target=target, reduction="none", dtype=torch.float32)
    results = value_and_gradient(loss, input, ones)
    expected = reference.cross_entropy(
        input[-2:], target[-2:], reduction="none", dtype=torch.float32
    )
    for result, part in zip(results, expected, strict=True):
        part.check(result[-2:])


@pytest.mark.slow
@pytest.mark.large
def test_one_row_of_more_than_2_to_the_31_elements_is_right_to_the_last(device):
    zeros = 2**31 + 16
    input = torch.zeros(zeros + 1, dtype=torch.bfloat16, device=device)
    input[-1] = 22
    total = zeros + math.exp(22)
    output = ext.softmax(input)
    within_an_ulp = partial(pytest.approx, rel=2**-7, abs=0)
    assert [bound.item() for bound in output[:-1].aminmax()] == within_an_ulp([1 / total] * 2)
    assert output[-1].item() == within_an_ulp(math.exp(22) / total)
    del output
    loss = partial(
        ext.cross_entropy, target=torch.tensor(zeros, device=device), dtype=torch.float32
    )
    value, gradient = value_and_gradient(loss, input, torch.ones((), device=device))
    assert value.item() == pytest.approx(math.log(total) - 22, rel=1e-5)
    assert gradient[-2:].tolist() == within_an_ulp([1 / total, -zeros / total])
