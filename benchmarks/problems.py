"""Describes what a benchmark case computes, and makes its tensors."""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

# Random numbers repeat after this many (a prime), since drawing a gigabyte takes seconds.
RANDOM_PERIOD = 1_000_003
SCALE = 0.125  # of attention with heads of 64


@dataclass(frozen=True)
class Problem:
    shape: tuple[int, ...]
    dim: int | tuple[int, ...] = -1  # the losses' class dim is 1
    group: str = "all"
    op: str = "softmax"  # log_softmax, cross_entropy, softmax_output
    dtype: torch.dtype = torch.float32
    widen: bool = False  # pass dtype=torch.float32
    values: str = "normal"  # wide, mostly -inf
    layout: str = "contiguous"  # transposed, channels last, sliced, strided, expanded
    preserve_format: bool = False
    masking: str | None = None  # with a scale: padding mask, full mask, boolean mask, causal
    target: str = "classes"  # half ignored, weighted, smoothed, probabilities
    head_scales: bool = False  # the scale is a tensor, with a value for each head
    learned: bool = False  # the scale is a tensor, and it or the probabilities get a gradient too
    interface: str = "function"  # module, torch.ops, compiled, backend, override
    requires_grad: bool = False
    backward: bool = False  # time the backward pass
    with_forward: bool = False  # and the forward pass with it
    threads: int | None = None  # None leaves the count as it is

    def __str__(self) -> str:
        """The shape, the dim and whatever else is not the default."""
        words = ["x".join(map(str, self.shape))]
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name in ("shape", "group") or value == field.default:
                continue
            if field.name in ("dim", "threads"):
                words.append(f"{field.name}={value}".replace(" ", ""))
            elif field.name == "dtype":
                words.append(str(value).removeprefix("torch."))
            else:
                words.append(field.name if value is True else value)
        return " ".join(words)

    @property
    def dims(self) -> list[int]:
        dims = self.dim if isinstance(self.dim, tuple) else (self.dim,)
        return [dim % len(self.shape) for dim in dims]

    @property
    def output_dtype(self) -> torch.dtype:
        return torch.float32 if self.widen else self.dtype

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def moved_bytes(self) -> int:
        """The bytes read and written if each pass touches each full-size tensor once."""
        if self.op == "cross_entropy":
            reads = 2 if self.target == "probabilities" else 1
            forward, backward = reads * self.input_bytes, (reads + 1) * self.input_bytes
        else:
            output_bytes = math.prod(self.shape) * self.output_dtype.itemsize
            forward, backward = self.input_bytes + output_bytes, self.input_bytes + 2 * output_bytes
        return backward + forward * self.with_forward if self.backward else forward

    def shrunk_to(self, max_bytes: float) -> "Problem":
        """Halves the batch, and the rows once there is only one, until the input fits."""
        problem = self
        while problem.input_bytes > max(max_bytes, self.dtype.itemsize):
            shape = list(problem.shape)
            batch = [d for d, size in enumerate(shape) if size > 1 and d not in self.dims]
            shape[max(batch or self.dims, key=shape.__getitem__)] //= 2
            problem = replace(problem, shape=tuple(shape))
        return problem


@dataclass
class Tensors:
    input: Tensor
    grad: Tensor | None = None
    scale: Tensor | None = None  # unless it is the number SCALE
    mask: Tensor | None = None  # for "causal", the triangle that stock torch needs
    target: Tensor | None = None
    weight: Tensor | None = None


def make_tensors(problem: Problem, device: torch.device) -> Tensors:
    torch.manual_seed(0)
    with device:
        input = _lay_out(_logits(problem), problem.layout)
        tensors = Tensors(input.requires_grad_(problem.requires_grad or problem.backward))
        if problem.masking:
            tensors.mask = _mask(problem)
        if problem.op in ("cross_entropy", "softmax_output"):
            tensors.target = _target(problem)
        if problem.learned and tensors.target is not None:
            tensors.target.requires_grad_(problem.backward)
        elif problem.learned:
            tensors.scale = torch.tensor(SCALE, requires_grad=problem.backward)
        elif problem.head_scales:
            tensors.scale = torch.full((problem.shape[1], 1, 1), SCALE)
        if problem.target == "weighted":
            tensors.weight = torch.rand(problem.shape[1], dtype=problem.output_dtype) + 0.5
        if problem.backward and problem.op != "cross_entropy":
            grad = _normal(problem.shape, problem.output_dtype)
            tensors.grad = _lay_out(grad, problem.layout) if problem.preserve_format else grad
    return tensors


def _normal(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    count = math.prod(shape)
    period = torch.randn(min(count, RANDOM_PERIOD), dtype=dtype)
    return period.repeat(math.ceil(count / RANDOM_PERIOD))[:count].view(shape)


def _logits(problem: Problem) -> Tensor:
    logits = _normal(problem.shape, problem.dtype)
    if problem.values == "wide":
        logits *= 30
    elif problem.values == "mostly -inf":
        logits.masked_fill_(logits < 1.3, -math.inf)  # nine in ten
        logits.select(problem.dims[0], 0).zero_()  # so that no row is empty
    return logits


def _lay_out(tensor: Tensor, layout: str) -> Tensor:
    width = tensor.shape[-1]
    match layout:
        case "transposed":
            return tensor.mT.contiguous().mT
        case "channels last":
            return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        case "sliced":
            return torch.nn.functional.pad(tensor, (1, 2))[..., 1 : width + 1]
        case "strided":
            return tensor.repeat_interleave(2, -1)[..., ::2]
        case "expanded":
            return tensor[:1].expand_as(tensor)
    return tensor


def _mask(problem: Problem) -> Tensor:
    batch, _, queries, keys = problem.shape
    if problem.masking == "causal":
        return torch.ones(queries, keys, dtype=torch.bool).tril()
    keep = torch.arange(keys) <= torch.randint(keys // 2, keys, (batch, 1, 1, 1))
    if problem.masking != "padding mask":
        keep = keep & (torch.rand(batch, 1, queries, keys) < 0.9)
        keep[..., 0] = True
    if problem.masking == "boolean mask":
        return keep
    lowest = torch.finfo(problem.dtype).min
    return torch.zeros(keep.shape, dtype=problem.dtype).masked_fill_(~keep, lowest)


def _target(problem: Problem) -> Tensor:
    if problem.target == "probabilities":
        return _normal(problem.shape, problem.output_dtype).flip(1).softmax(1)
    batch, classes, *rest = problem.shape
    target = torch.randint(classes, (batch, *rest))
    if problem.target == "half ignored":
        target.view(-1)[1::2] = -100
    return target
