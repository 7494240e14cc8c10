"""How this package and each peer compute a problem."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn

import torch_softmax_ext as ext
from benchmarks.harness import OURS, Case
from benchmarks.problems import SCALE, Problem, Tensors, make_tensors
from torch_softmax_ext._timing import Candidate

Forward = Callable[[Tensor], Any]

SMOOTHING = 0.1
MODULES = {
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
    "cross_entropy": "CrossEntropyLoss",
    "softmax_output": "SoftmaxOutput",
}


def make_case(problem: Problem, peers: Sequence[str], device: torch.device) -> Case:
    torch.compiler.reset()  # every compiled case gets code for its own shape
    tensors = make_tensors(problem, device)
    forwards = {OURS: ours} | {name: PEERS[name] for name in peers}
    return Case(
        name=str(problem),
        candidates={
            name: partial(_prepare, name, f, problem, tensors) for name, f in forwards.items()
        },
        reference=partial(_reference, problem, tensors),
        group=problem.group,
        device=device,
        # Stock torch rounds 16-bit intermediates, and gradients cancel.
        tolerance=0.1 if problem.dtype.itemsize == 2 else 1e-3,
        input_bytes=problem.input_bytes,
        moved_bytes=problem.moved_bytes,
    )


def ours(problem: Problem, tensors: Tensors) -> Forward:
    if problem.interface == "override":
        return stock(problem, tensors)
    if problem.interface == "backend":
        return torch.compile(_unfused(problem, tensors), backend="softmax_ext", dynamic=False)
    options = _loss_options(problem, tensors)
    if problem.widen:
        options["dtype"] = torch.float32
    if problem.preserve_format:
        options["memory_format"] = torch.preserve_format
    if problem.masking:
        options["scale"] = _scale(tensors)
        options |= {"is_causal": True} if problem.masking == "causal" else {"mask": tensors.mask}
    if problem.interface == "module":
        forward = _module(ext, problem, tensors, options)
    else:
        namespace = torch.ops.softmax_ext if problem.interface == "torch.ops" else ext
        function = getattr(namespace, problem.op)
        if namespace is not ext and tensors.scale is not None:
            function = function.tensor_scale
        second = problem.dim if tensors.target is None else tensors.target
        forward = _bind(function, second, **options)
    return _compile(forward) if problem.interface == "compiled" else forward


def stock(problem: Problem, tensors: Tensors) -> Forward:
    """Stock torch through the same interface as ours, so Inductor where ours is compiled."""
    forward = _unfused(problem, tensors)
    return _compile(forward) if problem.interface in ("compiled", "backend") else forward


def number(problem: Problem, tensors: Tensors) -> Forward:
    """Ours, with a number in place of a tensor as the scale."""
    return ours(problem, replace(tensors, scale=None))


def inductor(problem: Problem, tensors: Tensors) -> Forward:
    return _compile(_unfused(problem, tensors))


def onnx_runtime(problem: Problem, tensors: Tensors) -> Forward:
    _require(_is_plain_inference(problem), "only plain float32 inference is compared")
    onnx, runtime = import_module("onnx"), import_module("onnxruntime")
    shape, op = list(problem.shape), MODULES[problem.op]
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        graph (float{shape} x) => (float{shape} y) {{ y = {op}<axis = {problem.dim}>(x) }}
    """)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its idle threads would spin on the cores that the next candidate needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(model.SerializeToString(), options)
    feed = {"x": tensors.input.numpy()}
    return lambda _: session.run(None, feed)


def onednn(problem: Problem, tensors: Tensors) -> Forward:
    _require(
        _is_plain_inference(problem) and problem.op == "softmax",
        "only plain float32 softmax inference is compared",
    )
    input = tensors.input.to_mkldnn()
    return lambda _: torch.softmax(input, problem.dims[0])


def liger(problem: Problem, tensors: Tensors) -> Forward:
    return _gpu_peer(
        problem, tensors, "liger_kernel.transformers.functional", f"liger_{problem.op}"
    )


def quack(problem: Problem, tensors: Tensors) -> Forward:
    return _gpu_peer(problem, tensors, f"quack.{problem.op}", problem.op)


PEERS = {
    "torch": stock,
    "number": number,
    "inductor": inductor,
    "onnxruntime": onnx_runtime,
    "onednn": onednn,
    "liger": liger,
    "quack": quack,
}


def _prepare(
    name: str, build: Callable[[Problem, Tensors], Forward], problem: Problem, tensors: Tensors
) -> Candidate:
    if name == "liger":  # its loss overwrites the logits
        input = tensors.input.detach().clone().requires_grad_(tensors.input.requires_grad)
        tensors = replace(tensors, input=input)
    call = _call(build(problem, tensors), problem, tensors)
    overridden = name == OURS and problem.interface == "override"
    return Candidate(call, ext.override if overridden else nullcontext)


def _call(forward: Forward, problem: Problem, tensors: Tensors) -> Callable[[], object]:
    if not problem.backward:
        return partial(forward, tensors.input)

    given = tensors.input, tensors.scale, tensors.target
    leaves = [each for each in given if each is not None and each.requires_grad]

    def forward_and_backward() -> tuple[Tensor, Tensor]:
        output = forward(tensors.input)
        return output, torch.autograd.grad(output, leaves, tensors.grad)[0]

    if problem.with_forward:
        return forward_and_backward
    # A compiled backward pass may otherwise overwrite what was saved, and so run only once.
    with torch._functorch.config.patch(donated_buffer=False):
        output = forward(tensors.input)
        backward = partial(torch.autograd.grad, output, leaves, tensors.grad, retain_graph=True)
        backward()
    return lambda: backward()[0]


def _reference(problem: Problem, tensors: Tensors) -> object:
    """Stock torch in at least float32. A float64 copy of the largest cases would not fit."""
    dtype = torch.promote_types(problem.dtype, torch.float32)
    floats = {
        name: tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)
        for name, tensor in vars(tensors).items()
        if tensor is not None and tensor.is_floating_point()
    }
    tensors, problem = replace(tensors, **floats), replace(problem, interface="function")
    call = _call(_unfused(problem, tensors), problem, tensors)
    if problem.op not in ("softmax", "log_softmax"):
        return call()

    # A softmax's gradient is that of the output as it was rounded.
    def rounded(saved: Tensor) -> Tensor:
        is_float = saved.is_floating_point()
        return saved.detach().to(problem.output_dtype).to(saved.dtype) if is_float else saved

    with torch.autograd.graph.saved_tensors_hooks(rounded, lambda saved: saved):
        return call()


def _unfused(problem: Problem, tensors: Tensors) -> Forward:
    """The problem as a user of stock torch writes it. A plain call has no extra Python in it."""
    if problem.op == "softmax_output":
        return _bind(_SoftmaxOutput.apply, tensors.target)
    if problem.op == "cross_entropy":
        options = _loss_options(problem, tensors)
        if problem.interface == "module":
            loss = _module(nn, problem, tensors, options)
        else:
            raw = problem.interface == "torch.ops"
            function = torch.ops.aten.cross_entropy_loss if raw else F.cross_entropy
            loss = _bind(function, tensors.target, **options)
        return (lambda x: loss(x.float())) if problem.widen else loss

    namespace = torch.ops.aten if problem.interface == "torch.ops" else torch
    function = getattr(namespace, problem.op)
    if isinstance(problem.dim, tuple):
        softmax = partial(_over_dims, function, problem.dims, problem.output_dtype)
    elif problem.widen:
        softmax = partial(function, dim=problem.dim, dtype=torch.float32)
    elif problem.interface == "module":
        softmax = getattr(nn, MODULES[problem.op])(problem.dim)
    else:
        softmax = _bind(function, problem.dim)  # type: ignore[assignment]
    mask, scale = tensors.mask, _scale(tensors)
    if isinstance(scale, Tensor) and scale.ndim > 0:
        scale = scale.to(tensors.input.dtype)
    if mask is None:
        return softmax
    if mask.is_floating_point():
        return lambda x: softmax(x * scale + mask)
    hidden = ~mask
    return lambda x: softmax((x * scale).masked_fill(hidden, -math.inf))


def _over_dims(
    function: Callable[..., Tensor], dims: list[int], dtype: torch.dtype, x: Tensor
) -> Tensor:
    neighbours = list(range(dims[0], dims[0] + len(dims)))
    moved = x.movedim(dims, neighbours)
    flat = function(moved.flatten(neighbours[0], neighbours[-1]), dims[0], dtype)
    return flat.view(moved.shape).movedim(neighbours, dims)


class _SoftmaxOutput(torch.autograd.Function):
    """MXNet's operator with its default parameters, as a port to stock torch has it."""

    @staticmethod
    def forward(ctx: Any, data: Tensor, label: Tensor) -> Tensor:
        output = data.softmax(1)
        ctx.save_for_backward(output, label[:, None])
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        output, label = ctx.saved_tensors
        return output.scatter(1, label, output.gather(1, label) - 1), None


def _gpu_peer(problem: Problem, tensors: Tensors, module: str, name: str) -> Forward:
    """Liger and QuACK both take plain 2-D rows."""
    plain = Problem(problem.shape, problem.dim, problem.group, problem.op, problem.dtype)
    _require(
        replace(problem, backward=False, with_forward=False, widen=False) == plain
        and problem.dims == [len(problem.shape) - 1]
        and problem.op in ("softmax", "cross_entropy"),
        "only plain softmax and cross-entropy over the last dim",
    )
    _require(
        problem.with_forward or not problem.backward or problem.op == "softmax",
        "a loss may overwrite its logits",
    )
    function = getattr(import_module(module), name)
    if problem.op == "cross_entropy":
        return _bind(function, tensors.target)
    return lambda x: function(x.flatten(0, -2)).view(x.shape)


def _module(namespace: Any, problem: Problem, tensors: Tensors, options: dict[str, Any]) -> Forward:
    module_class = getattr(namespace, MODULES[problem.op])
    if tensors.target is not None:
        return _bind(module_class(**options), tensors.target)
    mask = options.pop("mask", None)
    module = module_class(problem.dim, **options)
    return module if mask is None else _bind(module, mask=mask)


def _scale(tensors: Tensors) -> float | Tensor:
    return SCALE if tensors.scale is None else tensors.scale


def _loss_options(problem: Problem, tensors: Tensors) -> dict[str, Any]:
    if problem.target == "smoothed":
        return {"label_smoothing": SMOOTHING}
    return {} if tensors.weight is None else {"weight": tensors.weight}


def _is_plain_inference(problem: Problem) -> bool:
    plain = Problem(problem.shape, problem.dim, problem.group, problem.op, values=problem.values)
    return problem == plain and isinstance(problem.dim, int) and problem.op.endswith("softmax")


def _require(supported: bool, reason: str) -> None:
    if not supported:
        raise NotImplementedError(reason)


def _bind(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Forward:
    return lambda x: function(x, *args, **kwargs)


def _compile(forward: Forward) -> Forward:
    return torch.compile(forward, fullgraph=True, dynamic=False)
