"""`override()` serves torch's own softmax with the package's kernels, and can be undone."""

import asyncio
import inspect
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_softmax_ext as ext
from tests.integrations.graphs import assert_same, logits, ops_run_by

FORMS = {
    "function": lambda x: torch.softmax(x, -1),
    "method": lambda x: x.softmax(0),
    "module": nn.Softmax(1),
    "log": lambda x: F.log_softmax(x, 1),
    "dtype": lambda x: F.softmax(x, -1, dtype=torch.float64),
    "transposed": lambda x: x.permute(2, 0, 1).log_softmax(-1),
    "loss": lambda x: F.cross_entropy(x, x.argmin(1), label_smoothing=0.1),
}


def is_served():
    return "softmax_ext::softmax" in ops_run_by(torch.softmax, torch.ones(2), 0)


def overridden(function):
    """`function`, with its forward and its backward pass under the override."""

    def run(x):
        with ext.override():
            return value_and_gradient(function)(x)

    return run


def value_and_gradient(function):
    def run(x):
        y = function(x)
        incoming = torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype)
        return y.detach(), *torch.autograd.grad(y, x, incoming)

    return run


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_form_is_served_forward_and_backward(form, dtype, device):
    x = torch.randn(3, 4, 5).to(device, dtype).requires_grad_()
    assert_same(overridden(form), value_and_gradient(form), [x])
    ours = {op for op in ops_run_by(overridden(form), x) if op.startswith("softmax_ext::")}
    assert "softmax_ext::_softmax_backward" in ours
    assert ours & {"softmax_ext::softmax", "softmax_ext::log_softmax"}


def test_it_brings_the_accuracy_of_the_kernels(device):
    x = torch.tensor([17.0, 0.0], device=device)
    with ext.override():
        served = x.log_softmax(0)
    expected = -torch.log1p(x.double()[0].neg().exp())
    torch.testing.assert_close(served[0].double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3)], ids=str)
def test_scalars_and_empty_tensors_are_as_in_stock(shape):
    step = value_and_gradient(lambda x: x.softmax(-1))
    x = logits(*shape)
    with ext.override():
        served = step(x)
    torch.testing.assert_close(served, step(x), rtol=0, atol=0)


def test_errors_keep_their_types():
    with ext.override():
        with pytest.raises(IndexError):
            torch.ones(2).softmax(1)
        with pytest.raises(NotImplementedError):
            torch.ones(2, dtype=torch.int64).softmax(0)


@pytest.mark.parametrize("function", [F.softmax, F.log_softmax])
def test_higher_derivatives_and_transforms_still_work(function):
    x = logits(2, 3, dtype=torch.float64)
    expected = torch.func.hessian(function)(x, 1)
    with ext.override():
        assert torch.autograd.gradgradcheck(lambda x: function(x, 1), x)
        torch.testing.assert_close(torch.func.hessian(function)(x, 1), expected)


def test_it_nests_and_then_restores_stock():
    assert not is_served()
    with ext.override():
        with ext.override():
            assert is_served()
        assert is_served()
    assert not is_served()


def test_stock_is_restored_after_an_exception():
    with pytest.raises(KeyError), ext.override():
        raise KeyError
    assert not is_served()


def test_a_graph_built_inside_can_run_backward_outside():
    x = logits(3, 4)
    with ext.override():
        y = x.softmax(-1)
    gradients = [torch.autograd.grad(y[0, 0], x) for y in (y, x.softmax(-1))]
    torch.testing.assert_close(*gradients)


def test_other_threads_are_served_too():
    x, results = torch.tensor([17.0, 0.0]), []
    with ext.override():
        thread = threading.Thread(target=lambda: results.append(x.log_softmax(0)))
        thread.start()
        thread.join()
    assert torch.equal(results[0], ext.log_softmax(x, 0))


def test_compiling_works_inside_it():
    function = torch.compile(lambda x: (x * 2).softmax(-1), backend="aot_eager")
    x = logits(3, 4)
    assert_same(overridden(function), value_and_gradient(lambda x: (x * 2).softmax(-1)), [x])


WHOLE_PROCESS = """
import gc, torch
stock = torch._C._dispatch_dump("aten::_softmax")
import torch_softmax_ext as ext
assert torch._C._dispatch_dump("aten::_softmax") == stock, "the import changed torch"
ext.override()
gc.collect()
x = torch.tensor([17.0, 0.0])
assert torch.equal(x.log_softmax(0), ext.log_softmax(x, 0)), "the override did not last"
"""


def test_the_import_changes_nothing_and_a_process_wide_override_is_silent():
    # Torch warns once in a process, so only a new one can show that it does not.
    run = subprocess.run([sys.executable, "-c", WHOLE_PROCESS], capture_output=True, text=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


def test_as_a_decorator_it_is_on_only_while_the_function_runs():
    def near_zero():
        return torch.tensor([17.0, 0.0]).log_softmax(0)[0].item()

    stock = near_zero()
    decorated = ext.override()(near_zero)
    assert near_zero() == stock
    assert decorated() == decorated() == pytest.approx(-4.14e-8, rel=1e-3, abs=0)
    assert near_zero() == stock


def test_a_decorator_without_parentheses_says_so_and_stays_off():
    with pytest.raises(TypeError, match=r"needs parentheses: @override\(\)"):
        ext.override(is_served)
    assert not is_served()


def test_a_generator_is_served_between_its_yields():
    at_the_end = []

    @ext.override()
    def steps():
        try:
            sent = yield is_served()
            yield sent, is_served()
        except KeyError:
            yield "caught", is_served()
        finally:
            at_the_end.append(is_served())

    assert inspect.isgeneratorfunction(steps)
    generator = steps()
    assert (next(generator), is_served()) == (True, False)
    assert (generator.send("sent"), is_served()) == (("sent", True), False)
    assert (generator.throw(KeyError()), is_served()) == (("caught", True), False)
    generator.close()
    assert list(steps()) == [True, (None, True)]
    assert (at_the_end, is_served()) == ([True, True], False)


def test_an_async_generator_is_served_between_its_yields():
    at_the_end = []

    @ext.override()
    async def steps():
        try:
            sent = yield is_served()
            await asyncio.sleep(0)
            yield sent, is_served()
        except KeyError:
            yield "caught", is_served()
        finally:
            at_the_end.append(is_served())

    async def consume():
        generator = steps()
        assert (await anext(generator), is_served()) == (True, False)
        assert (await generator.asend("sent"), is_served()) == (("sent", True), False)
        assert (await generator.athrow(KeyError()), is_served()) == (("caught", True), False)
        await generator.aclose()
        assert [each async for each in steps()] == [True, (None, True)]
        generator = steps()
        await anext(generator)
        with pytest.raises(IndexError):
            await generator.athrow(IndexError())

    assert inspect.isasyncgenfunction(steps)
    asyncio.run(consume())
    assert (at_the_end, is_served()) == ([True] * 3, False)


def test_a_coroutine_is_served_until_it_returns_or_is_cancelled():
    @ext.override()
    async def serve(seconds):
        await asyncio.sleep(seconds)
        return is_served(), await asyncio.to_thread(is_served)

    async def overlap():
        cancelled, finished = (asyncio.create_task(serve(seconds)) for seconds in (60, 0))
        assert not is_served()
        await asyncio.sleep(0)
        cancelled.cancel()
        assert await finished == (True, True)
        assert cancelled.cancelled()
        assert not is_served()

    assert inspect.iscoroutinefunction(serve)
    asyncio.run(overlap())
