"""What only a real GPU can show. Tensors past 2^31 elements are in tests/test_robustness.py."""

import pytest
import torch

import torch_softmax_ext as ext
from tests import reference
from tests.support import assert_identical, class_targets, run_python, verify_loss, verify_softmax

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# One launch, and two with a buffer between them.
SHAPES = {"rows": (64, 197), "split": (2, 2**18)}
each_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=list(SHAPES))


def step(x, target):
    """Every launcher, forward and backward."""
    x = x.detach().requires_grad_()
    output = ext.log_softmax(x, scale=0.5)
    loss = ext.cross_entropy(output, target, label_smoothing=0.1)
    return output.detach(), loss.detach(), *torch.autograd.grad(loss, x)


def inputs(shape, device="cuda"):
    x = torch.randn(shape, device=device)
    return x, class_targets(x)


@pytest.mark.parametrize(
    "shape",
    [(20000, 7), (3000, 197), (140, 16001), (140, 50257), (3, 2**20 + 1), (270, 1100, 24)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_full_chip_gives_the_right_values_and_the_same_bits_each_time(shape, dtype):
    x = torch.randn(shape, device="cuda", dtype=dtype)
    first, _ = verify_softmax(ext.softmax, x, 1)
    verify_loss(x, class_targets(x), reduction="none")
    for _ in range(10):
        assert_identical(ext.softmax(x, 1), first)


@pytest.mark.parametrize("classes", [1000, 50257, 128256])
def test_the_loss_of_a_row_has_the_same_bits_alone_and_in_a_batch(classes):
    x, target = inputs((300, classes))
    options = {"reduction": "none", "dtype": torch.float32}
    whole = ext.cross_entropy(x.bfloat16(), target, **options)
    assert_identical(ext.cross_entropy(x[7].bfloat16(), target[7], **options), whole[7])


@each_shape
def test_no_call_waits_for_the_device(shape):
    x, target = inputs(shape)
    expected = step(x, target)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = step(x, target)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(actual, expected)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (2, 5, 0)], ids=str)
def test_an_empty_loss_does_not_wait_for_the_device(shape):
    x = torch.empty(shape, device="cuda")
    target = torch.full((shape[0], *shape[2:]), -100, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = ext.cross_entropy(x, target, reduction="sum")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.item() == 0


@each_shape
def test_kernels_run_on_the_current_stream(shape):
    x, target = inputs(shape)
    expected = step(x, target)
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would see the zeros
        actual = step(late.copy_(x), target)
    side.synchronize()
    assert_identical(actual, expected)


@each_shape
def test_a_captured_graph_replays_on_new_values(shape):
    x, target = inputs(shape)
    step(x, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(x, target)
    x.normal_()
    graph.replay()
    assert_identical(captured, step(x, target))


@each_shape
def test_reduce_overhead_mode_trains(shape):
    def loss(x, target):
        return ext.cross_entropy(ext.log_softmax(x), target)

    compiled = torch.compile(loss, mode="reduce-overhead", fullgraph=True, dynamic=False)
    for _ in range(4):  # warm-up, recording and replays
        torch.compiler.cudagraph_mark_step_begin()
        x, target = inputs(shape)
        x.requires_grad_()
        actual, expected = compiled(x, target), loss(x, target)
        assert_identical(actual, expected)
        assert_identical(torch.autograd.grad(actual, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_float32_unless_told_otherwise(function, dtype):
    x = torch.randn(9, 197, device="cuda", dtype=dtype)
    with torch.autocast("cuda", dtype):
        output, kept = function(x), function(x, dtype=dtype)
        loss = ext.cross_entropy(x, class_targets(x))
    assert (output.dtype, kept.dtype, loss.dtype) == (torch.float32, dtype, torch.float32)
    reference.softmax(x, dtype=torch.float32, log=function is ext.log_softmax).check(output)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_shape
def test_a_tensor_on_a_gpu_that_is_not_the_current_one_is_right(shape):
    x, target = inputs(shape, "cuda:1")
    with torch.cuda.device(0):
        verify_softmax(ext.softmax, x)
        verify_loss(x, target)
        assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("bad", [-1, 5])
def test_a_target_out_of_range_fails_a_device_assertion(bad):
    script = f"""
import os, torch, torch_softmax_ext as ext
x, target = torch.randn(2, 5, device="cuda"), torch.tensor([0, {bad}], device="cuda")
try:
    ext.cross_entropy(x, target).item()
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)  # the GPU cannot be used again, even to clean up
"""
    assert "device-side assert" in run_python("-c", script)
