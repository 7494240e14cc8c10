"""Says which kernels this machine uses, checks them against float64 and times them beside torch."""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_softmax_ext as ext
from torch_softmax_ext import _C
from torch_softmax_ext._timing import Candidate, median_ratio, time_interleaved

# One of each traversal: (name, shape, dim).
SHAPES = [
    ("classifier", (64, 1000), -1),
    ("expert router", (4096, 8), -1),
    ("attention", (12, 197, 197), -1),
    ("sampling", (4, 128256), -1),
    ("segmentation", (2, 21, 128, 128), 1),
]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SECONDS_PER_SHAPE = 0.2


def comparisons(input: Tensor, dim: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields the name of each check, our result and the float64 one."""
    input = input.detach().requires_grad_()
    exact = input.detach().double().requires_grad_()
    grad = torch.randn_like(input)
    target = input.detach().argmin(dim)
    for name, ours, expected in [
        ("softmax", ext.softmax(input, dim), exact.softmax(dim)),
        ("log_softmax", ext.log_softmax(input, dim), exact.log_softmax(dim)),
        (
            "cross_entropy",
            ext.cross_entropy(input.movedim(dim, 1), target, reduction="none"),
            F.cross_entropy(exact.movedim(dim, 1), target, reduction="none"),
        ),
    ]:
        yield name, ours, expected
        incoming = grad if ours.shape == grad.shape else torch.ones_like(ours)
        yield (
            f"{name} gradient",
            torch.autograd.grad(ours, input, incoming)[0],
            torch.autograd.grad(expected, exact, incoming.double())[0],
        )


def failed_checks(input: Tensor, dim: int) -> list[str]:
    failures = []
    for dtype in DTYPES:
        info = torch.finfo(dtype)
        # Rounding dominates the error in 16 bits, and the exponential in the wider types.
        tolerance = info.eps * (2 if dtype.itemsize == 2 else 32)
        for name, ours, expected in comparisons(input.to(dtype), dim):
            # The floor is the spacing of subnormals, which float16 probabilities reach.
            allowed = tolerance * expected.abs().clamp(min=info.tiny).norm()
            if not (ours.double() - expected).norm() <= allowed:
                failures.append(f"{name} in {dtype}")
    return failures


def compare_times(input: Tensor, dim: int) -> str:
    candidates = {
        "ours": Candidate(partial(ext.softmax, input, dim)),
        "torch": Candidate(partial(torch.softmax, input, dim)),
    }
    ours, stock = time_interleaved(candidates, SECONDS_PER_SHAPE, input.device).values()
    microseconds = "".join(f"{statistics.median(times) * 1e6:10.1f}" for times in (ours, stock))
    return f"{microseconds}{median_ratio(stock, ours):9.1f}x"


def report(device: torch.device, kernels: str) -> bool:
    """Prints one device's table, and returns whether every check passed."""
    print(f"\n{kernels}")
    print(f"{'float32 softmax':42}{'ours, µs':>10}{'torch, µs':>10}{'speed-up':>10}  checks")
    passed = True
    for name, shape, dim in SHAPES:
        input = torch.randn(shape, device=device)
        # The checks take whole rows but only a few, which keeps four dtypes of them quick.
        sample = input[
            tuple(slice(None if d == dim % input.ndim else 3) for d in range(input.ndim))
        ]
        failures = failed_checks(sample.contiguous(), dim)
        passed &= not failures
        times = f"{'not timed':>30}" if _C.interpreting() else compare_times(input, dim)
        verdict = f"FAILED: {', '.join(failures)}" if failures else "ok"
        print(f"{name:15}{f'{shape}, dim {dim}':27}{times}  {verdict}", flush=True)
    return passed


def main() -> int:
    torch.manual_seed(0)
    print(f"torch_softmax_ext {ext.__version__} on torch {torch.__version__}")
    cpu = f"{_C.cpu_capability()} kernels, threads: {torch.get_num_threads()}"
    if _C.interpreting():
        cpu = "Triton kernels in the interpreter"
    passed = report(torch.device("cpu"), f"CPU: {cpu}")
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_name()
        if find_spec("triton"):
            passed &= report(torch.device("cuda"), f"{gpu}: Triton kernels")
        else:
            print(f"\n{gpu}: no kernels without Triton. Install it with `pip install triton`.")
    print("\nAll checks against float64 passed." if passed else "\nSome checks FAILED.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
