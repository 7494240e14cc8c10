"""Runs a function through the backend's rewrite, and compares it with the function itself."""

from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from torch_softmax_ext._compiler import rewrite

aten = torch.ops.aten
INF = float("inf")


@dataclass
class Call:
    """One op that reached the dispatcher, with its arguments by name."""

    name: str
    arguments: dict


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        schema = op._schema
        arguments = {argument.name: argument.default_value for argument in schema.arguments}
        arguments |= dict(zip(arguments, args, strict=False)) | (kwargs or {})
        if op is not aten.detach.default:  # which is autograd saving a tensor
            self.calls.append(Call(schema.name, arguments))
        return op(*args, **(kwargs or {}))


class Float64Shadow(TorchDispatchMode):
    """Repeats each op in float64 on a twin of its memory, so views and writes mean the same."""

    def __init__(self):
        super().__init__()
        self.twins = {}

    def exact(self, value):
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        if not (torch.is_tensor(value) and value.is_floating_point()):
            return value
        storage = value.untyped_storage()
        if storage not in self.twins:
            self.twins[storage] = value.new_empty(0).set_(storage).to(torch.float64, copy=True)
        return self.twins[storage].as_strided(value.shape, value.stride(), value.storage_offset())

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        exact_args, exact_kwargs = tree_map(self.exact, (args, kwargs or {}))
        results = op(*args, **(kwargs or {}))
        exact_results = op(*exact_args, **exact_kwargs)
        for result, exact in zip(tree_leaves(results), tree_leaves(exact_results), strict=True):
            is_float = torch.is_tensor(result) and result.is_floating_point()
            if is_float and result.untyped_storage() not in self.twins:
                self.exact(result).copy_(exact)
        return results


def rewrite_all(module):
    """The rewrite with every call admitted, which shows the rules on the smallest graphs."""
    return rewrite(module, admits=lambda call: True)


class Rewritten:
    """A function whose rewritten graphs run eagerly, which keeps their strides and writes real."""

    def __init__(self, function, dynamic=False):
        torch._dynamo.reset()
        self.graphs = []
        self.calls = []
        self.function = torch.compile(function, backend=self._backend, dynamic=dynamic)

    def __call__(self, *inputs):
        self.calls = []
        return self.function(*inputs)

    def _backend(self, module, _):
        self.graphs.append(rewrite_all(module))

        def run(*inputs):
            with Recorder() as recorder:
                outputs = module(*inputs)
            self.calls += recorder.calls
            return outputs

        return run

    @property
    def ops(self):
        """The names of the ops of the last run, with `aten::` left out."""
        return [call.name.removeprefix("aten::") for call in self.calls]

    @property
    def fused(self):
        """The arguments of the last run's only softmax or loss of the package."""
        ours = [call for call in self.calls if call.name.startswith("softmax_ext::")]
        (call,) = [call for call in ours if call.name != "softmax_ext::_invert"]
        return call.arguments


def duplicate(tensor):
    """A copy with the same strides, even those that overlap or leave gaps."""
    copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    copy.set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return copy.requires_grad_(tensor.requires_grad)


def observe(function, inputs, context=None, writes=False):
    """The outputs, the inputs afterwards and their gradients, from a run on copies.

    With `writes`, the caller doubles the first output in place before the backward pass.
    """
    inputs = [duplicate(tensor) for tensor in inputs]
    with context or nullcontext():
        outputs = tree_leaves(function(*inputs))
        if writes:
            outputs[0].mul_(2)
        tracked = [output for output in outputs if output.requires_grad]
        with _disable_current_modes():
            generator = torch.Generator().manual_seed(0)
            incoming = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in tracked]
        torch.autograd.backward(tracked, incoming)
    return outputs, inputs, [tensor.grad for tensor in inputs]


def observe_with_float64(function, inputs, writes=False):
    """What `observe` gives, and the same with no rounding to fewer than 64 bits on the way."""
    shadow = Float64Shadow()
    observed = observe(function, inputs, shadow, writes)
    with torch.no_grad():
        return observed, tree_map(shadow.exact, observed)


def autograd_refuses(function, inputs):
    try:
        observe(function, inputs)
    except RuntimeError as error:
        return "inplace" in str(error).replace("-", "")
    return False


def significant_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_as_accurate(got, peer, exact, eps):
    """`got` is about as near to the float64 result as `peer` is, given its roundings of `eps`."""
    assert (got.shape, got.dtype) == (peer.shape, peer.dtype)
    got, peer, exact = (tensor.detach().double() for tensor in (got, peer, exact))
    size, peer_error = (t.nan_to_num(0, 0, 0).abs().max().item() for t in (exact, peer - exact))
    # The kernels' own arithmetic is on terms near 1, which may cancel.
    arithmetic = 8 * min(eps, torch.finfo(torch.float32).eps) * max(size, 1)
    allowed = 2 * peer_error + eps / 2 * size + arithmetic
    good = got.isclose(exact, 0, allowed, equal_nan=True) | got.isclose(peer, 0, 0, equal_nan=True)
    assert good.all(), f"{got[~good]} is not within {allowed:.3g} of {exact[~good]}"


def assert_same(actual, original, inputs, eps=None):
    """`actual` has the values, writes, gradients, dtypes and strides of `original`.

    `eps` is that of the narrowest type on the way, by default among the inputs and outputs.
    """
    theirs, exact = observe_with_float64(original, inputs)
    floats = [t for t in (*inputs, *theirs[0]) if t.is_floating_point()]
    eps = eps or max(torch.finfo(tensor.dtype).eps for tensor in floats)
    assert_observed_alike(observe(actual, inputs), theirs, exact, eps)


def assert_observed_alike(ours, theirs, exact, eps):
    for got, peer, value in zip(*map(tree_leaves, (ours, theirs, exact)), strict=True):
        if peer is None:
            assert got is None
        else:
            assert_as_accurate(got, peer, value, eps)
    for got, expected in zip(ours[0], theirs[0], strict=True):
        assert significant_strides(got) == significant_strides(expected)
        assert got.requires_grad == expected.requires_grad


def check(function, *inputs, eps=None, dynamic=False):
    """Asserts that the rewrite keeps the function's meaning, and returns it to be inspected."""
    rewritten = Rewritten(function, dynamic)
    assert_same(rewritten, function, inputs, eps)
    return rewritten


def cases(**functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions)


def logits(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def ops_run_by(function, *inputs):
    """The names that the profiler sees during one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return [event.name for event in profile.events()]
