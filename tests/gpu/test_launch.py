"""The launchers' own work: what they ask Triton for, and what they say when it is missing."""

import weakref
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from triton.backends.compiler import BaseBackend
from triton.runtime.jit import JITFunction, create_function_from_signature

import torch_softmax_ext as ext
from tests.gpu.calls import Call
from tests.gpu.machine_code import TARGETS
from tests.support import class_targets, run_python, verify_loss, verify_softmax
from torch_softmax_ext import _C, _gpu
from torch_softmax_ext._gpu import launch
from torch_softmax_ext._gpu.plan import Tuning
from torch_softmax_ext._gpu.softmax_kernels import softmax_kernel


def run_compiled(script):
    return run_python("-c", script, TRITON_INTERPRET="0", SOFTMAX_EXT_INTERPRET="0")


@pytest.mark.parametrize(("mask", "most"), [(None, 36), ("bool", 60)])
def test_a_decoding_loop_compiles_few_variants(mask, most, request):
    previous = _C.set_interpret(True)
    request.addfinalizer(lambda: _C.set_interpret(previous))
    kernel = softmax_kernel
    if not isinstance(kernel, JITFunction):  # it is interpreted
        kernel = JITFunction(kernel.fn, **kernel.kwargs)
    specialize = create_function_from_signature(kernel.signature, kernel.params, BaseBackend)
    variants = set()

    def record(search, *arguments):  # what keys Triton's own cache
        variants.add((repr(specialize(*arguments)[1]), search.keywords["num_warps"]))

    _, h100 = TARGETS["sm_90"]
    with launch.pinned(h100, Tuning()), mock.patch.object(launch, "_interpret", record):
        for length in range(1, 4097):
            Call("softmax", (12, length, 1), mask=mask).bind()()
    assert 13 <= len(variants) <= most, len(variants)


def test_without_triton_a_call_says_what_to_install():
    script = """
import sys, torch, torch_softmax_ext as ext
sys.modules["triton"] = None
try:
    ext.softmax(torch.ones(3))
except ImportError as error:
    print(error)
"""
    assert "pip install triton" in run_python("-c", script, SOFTMAX_EXT_INTERPRET="1")


def test_a_repeated_launch_sends_the_driver_what_triton_would():
    script = """
import torch
from tests.gpu.machine_code import Call, pretend
sent = []
def record(*arguments):
    sent.append([each.dtype if torch.is_tensor(each) else each for each in arguments])
    del sent[-1][6:9]  # the profiler's hooks, which only Triton's own launch passes
plain = Call("softmax", (4, 8, 1), mask="bool")
with pretend("sm_90", record):
    for call in (plain, plain, plain._replace(offset=1)):
        call.bind()()
first, again, shifted = sent
print(first == again, first[4] is shifted[4])
"""
    assert run_compiled(script).split() == ["True", "False"]


def test_a_launcher_keeps_its_kernel_loaded_after_triton_forgets_it():
    class Compiled:
        run = function = packed_metadata = None

    cache = [Compiled()]
    compiled, kernel = weakref.ref(cache[0]), {(1,): lambda *_, **__: cache.pop()}
    with (
        mock.patch.object(launch, "is_interpreted", return_value=False),
        mock.patch("triton.runtime.driver"),
    ):
        launcher = launch.bind(kernel, torch.device("cpu"), 1, 1, ())
    launcher()
    assert not cache and compiled() is not None


def test_the_mean_loss_takes_three_launches_forward_and_one_backward():
    script = """
import torch, torch_softmax_ext as ext
from tests.gpu.machine_code import pretend
x, grad = torch.empty(8, 256000, requires_grad=True), torch.ones(())
target = torch.zeros(8, dtype=torch.int64)
with pretend("sm_90", lambda *_: print("launch")), torch.profiler.profile() as profile:
    loss = ext.cross_entropy(x, target)
    print("backward")
    torch.autograd.grad(loss, x, grad)
print(*{event.name for event in profile.events() if event.name.startswith("aten::")})
"""
    *launches, ops = run_compiled(script).splitlines()
    assert launches == ["launch"] * 3 + ["backward", "launch"]
    views = {"as_strided", "view", "reshape", "alias", "detach", "expand", "permute"}
    others = {op.removeprefix("aten::") for op in ops.split() if "empty" not in op}
    assert others <= views


@pytest.mark.parametrize(
    "cut",
    [lambda x: x[:, :-1], lambda x: x[..., :35], lambda x: x[:, 1:, :32], lambda x: x[::2, :, 3:]],
    ids=["last token", "padding", "both", "unaligned"],
)
def test_rows_with_gaps_are_read_where_they_lie(gpu, cut):
    logits = cut(torch.randn(3, 4, 40, device=gpu).bfloat16())
    with mock.patch.object(_gpu, "run", wraps=_gpu.run) as run:
        verify_softmax(ext.log_softmax, logits)
        verify_loss(logits.mT, class_targets(logits.mT))
    softmax, _, loss, loss_backward = (call.args[2:] for call in run.call_args_list)
    read = softmax[1], loss[0], loss_backward[0]
    assert [tensor.data_ptr() for tensor in read] == [logits.data_ptr()] * 3


def test_columns_with_gaps_between_their_matrices_are_found(gpu):
    verify_softmax(ext.softmax, torch.randn(6, 37, 19, device=gpu)[::2], 1)
