"""The documented error bounds, at any length and along any dim."""

import pytest
import torch

import torch_softmax_ext as ext
from tests import reference
from tests.support import INF, each_dtype, each_traversal, verify_softmax

DISTRIBUTIONS = {
    "wide": lambda x: x * 30,
    "far from zero": lambda x: x + 1000,
    "far below zero": lambda x: x - 1000,
    "nearly flat": lambda x: x * 1e-4,
    "many ties": lambda x: x.round().clamp(max=1),
    "rising": lambda x: (x * 10).sort(1).values,
    "falling": lambda x: (x * 10).sort(1, descending=True).values,
    "mostly -inf": lambda x: x.masked_fill((x < 1) & (x < x.amax(1, keepdim=True)), -INF),
    "one far ahead": lambda x: x + 25 * (x == x.amax(1, keepdim=True)),
}


@each_dtype
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_any_distribution_of_logits_is_accurate(function, device, dtype, distribution):
    for shape in [(19, 5), (3, 131), (2, 37, 19)]:
        input = DISTRIBUTIONS[distribution](torch.randn(shape, dtype=torch.float64))
        verify_softmax(function, input.to(device, dtype), 1)


@pytest.mark.large
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("shape", [(1, 150_001), (1, 30_001, 3), (1, 2_001, 35)], ids=str)
def test_long_sums_stay_accurate(function, device, distribution, shape):
    verify_softmax(function, DISTRIBUTIONS[distribution](torch.randn(shape)).to(device), 1)


@pytest.mark.large
@each_dtype
def test_every_short_length_is_accurate(function, device, dtype):
    for length in range(1, 132):
        verify_softmax(function, torch.randn(35, length, dtype=dtype, device=device) * 3)


@pytest.mark.large
@each_dtype
def test_every_small_inner_size_is_accurate(function, device, dtype):
    for inner in range(2, 68):
        length = (1, 2, 3, 21, 70)[inner % 5]
        verify_softmax(function, torch.randn(3, length, inner, dtype=dtype, device=device) * 3, 1)


@each_dtype
@pytest.mark.parametrize("length", [1, 2, 64, 197, 1000, 50257])
def test_common_lengths_are_accurate(function, device, dtype, length):
    verify_softmax(function, torch.randn(2, length, dtype=dtype, device=device) * 3)


@each_traversal
def test_the_peak_is_found_at_every_position(function, device, shape, dim):
    length = shape[dim]
    input = torch.randn(length, length) + 200 * torch.eye(length)
    if len(shape) == 3:
        input = input[None]
    verify_softmax(function, input.to(device), dim)


@pytest.mark.large
@each_dtype
def test_the_whole_range_of_the_exponential_is_accurate(function, device, dtype):
    lowest = -760 if dtype == torch.float64 else -110
    gaps = torch.linspace(lowest, 0, 20_000, dtype=dtype, device=device)
    verify_softmax(function, torch.stack([gaps, torch.zeros_like(gaps)], 1))
    verify_softmax(function, gaps)


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "dim"), [((4096, 8), 1), ((64, 1000), 1), ((2, 50257), 1), ((300, 200), 0)], ids=str
)
def test_rms_error_is_within_twice_that_of_torch(function, device, shape, dim):
    input = torch.randn(shape, device=device)
    expected = reference.softmax(input, dim, log=function is ext.log_softmax).value
    ours, stock = (
        (reference.exact(call(input, dim)) / expected - 1).square().mean().sqrt()
        for call in (function, getattr(torch, function.__name__))
    )
    assert ours <= 2 * stock


def test_float16_subnormal_results_are_kept(device):
    input = torch.tensor([0, -11, -14, -16], dtype=torch.float16, device=device)
    output, _ = verify_softmax(ext.softmax, input)
    assert (output[1:] > 0).all()
    assert (output[1:] < torch.finfo(torch.float16).tiny).all()


@each_dtype
def test_the_largest_finite_logits_do_not_overflow(function, device, dtype):
    largest = torch.finfo(dtype).max
    input = [[largest, largest, 0], [largest, -largest, 1], [-largest, -largest, -largest]]
    output, _ = verify_softmax(function, torch.tensor(input, dtype=dtype, device=device))
    assert not output.isnan().any()
