"""Runs a function through the backend's rewrite, and compares it with the function itself."""

from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
        self.graphs.append(rewrite(module))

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


def observe(function, inputs):
    """The outputs, the inputs afterwards and their gradients, from a run on copies."""
    inputs = [duplicate(tensor) for tensor in inputs]
    outputs = tree_leaves(function(*inputs))
    tracked = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(0)
    incoming = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in tracked]
    torch.autograd.backward(tracked, incoming)
    return outputs, inputs, [tensor.grad for tensor in inputs]


def significant_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_same(actual, original, inputs, eps=None):
    """`actual` has the values, writes, gradients, dtypes and strides of `original`.

    `eps` is that of the narrowest type on the way, by default among the inputs and outputs.
    """
    ours, theirs = observe(actual, inputs), observe(original, inputs)
    floats = [t for t in (*inputs, *theirs[0]) if t.is_floating_point()]
    eps = eps or max(torch.finfo(tensor.dtype).eps for tensor in floats)
    for got, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if expected is None:
            assert got is None
            continue
        # Stock rounds at every step, by up to half an eps of the largest term.
        size = expected.detach().double().nan_to_num(0, 0, 0).abs().max().clamp(min=1).item()
        torch.testing.assert_close(got, expected, rtol=0, atol=8 * eps * size, equal_nan=True)
    for got, expected in zip(ours[0], theirs[0], strict=True):
        assert significant_strides(got) == significant_strides(expected)
        assert got.requires_grad == expected.requires_grad


def check(function, *inputs, eps=None, dynamic=False):
    """Asserts that the rewrite keeps the function's meaning, and returns it to be inspected."""
    rewritten = Rewritten(function, dynamic)
    assert_same(rewritten, function, inputs, eps)
    return rewritten


def logits(*shape, dtype=torch.float32, grad=True):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def ops_run_by(function, *inputs):
    """The names that the profiler sees during one call."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*inputs)
    return [event.name for event in profile.events()]
