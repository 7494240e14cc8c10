"""What each op must give, in float64 on the CPU, with the error that the accuracy bounds allow.

Stock softmax is never the reference: it fails several of these bounds, in float64 too.
"""

import math
from typing import NamedTuple

import torch

# The constant of the documented relative bound, (32 + |x - peak|) * eps. Gradients have no bound of
# their own, and are held to this many eps of the terms that they add up.
BASE_ERROR = 32


class Expected(NamedTuple):
    value: torch.Tensor
    allowed: torch.Tensor  # the absolute error of each element

    def check(self, actual):
        """Asserts the shape, each finite error, and where the infinities and NaNs are."""
        assert actual.shape == self.value.shape
        rounded = self.value.to(actual.dtype).double()  # may overflow, and rightly so
        actual = exact(actual)
        good = (actual == rounded) | (actual.isnan() & rounded.isnan())
        good |= ((actual - self.value).abs() <= self.allowed) & self.value.isfinite()
        if not good.all():
            first = tuple((~good).nonzero()[0].tolist())
            raise AssertionError(
                f"{int((~good).sum())} of {good.numel()} elements are wrong. At {first}: "
                f"{actual[first].item()!r}, not {self.value[first].item()!r} "
                f"± {self.allowed[first].item():.3g}"
            )


def exact(tensor):
    return tensor.detach().to("cpu", torch.float64)


def compute_dtype(dtype):
    return torch.promote_types(dtype, torch.float32)


def ulp(value, dtype):
    """The spacing of `dtype`'s numbers around each float64 value."""
    info = torch.finfo(dtype)
    return info.eps * value.abs().clamp(min=info.tiny).log2().floor().exp2()


def visible(input, mask=None, is_causal=False):
    """False where a boolean mask or the causal triangle hides an entry."""
    keep = torch.ones(input.shape, dtype=torch.bool, device=input.device)
    if mask is not None and mask.dtype == torch.bool:
        keep = keep & mask
    return keep.tril() if is_causal else keep


def logits(input, dtype=None, *, scale=None, mask=None, is_causal=False):
    """`input * scale + mask` in the compute dtype, the value that accuracy is measured from."""
    compute = compute_dtype(dtype or input.dtype)
    result = input.to(dtype or input.dtype).to(compute)
    if scale is not None:
        result = result * (scale.to(compute) if torch.is_tensor(scale) else scale)
    if mask is not None and mask.is_floating_point():
        result = result + mask.to(compute)
    return result.masked_fill(~visible(input, mask, is_causal), -math.inf)


def unfused(input, dim=-1, *, log=False, **options):
    """The plain formula in stock ops, which autograd can differentiate. No row may be empty."""
    result = logits(input, **options)
    result = result - result.detach().amax(dim, keepdim=True)
    result = result - result.exp().sum(dim, keepdim=True).log()
    return result if log else result.exp()


def softmax(input, dim=-1, dtype=None, *, log=False, safe=None, **options):
    if safe is None:
        safe = options.get("mask") is not None or options.get("is_causal", False)
    dtype = dtype or input.dtype
    expected = _distribution(exact(logits(input, dtype, **options)), dim, dtype, log, safe)
    if dtype.itemsize == 2:
        flushed = _underflow(expected.value, torch.float32, log, input, dim)
        return Expected(expected.value, torch.maximum(ulp(expected.value, dtype), flushed))
    return expected


def softmax_gradient(input, output, grad, dim=-1, *, log=False, scale=None, safe=None, **masks):
    """The input's gradient, from the output that the forward pass gave."""
    if safe is None:
        safe = masks.get("mask") is not None or masks.get("is_causal", False)
    info = torch.finfo(compute_dtype(output.dtype))
    keep = visible(input, **masks).cpu()
    y, g = exact(output), exact(grad)
    if log:
        value = g - y.exp() * g.sum(dim, keepdim=True)
        exp_error = 1 + y.abs().nan_to_num(posinf=0) / BASE_ERROR
        terms = g.abs() + y.exp() * exp_error * g.abs().sum(dim, keepdim=True)
    else:
        g = g.where(keep, 0)
        value = y * (g - (g * y).sum(dim, keepdim=True))
        terms = y * (g.abs() + (g * y).abs().sum(dim, keepdim=True))
    if safe:
        keep = keep & (y != (-math.inf if log else 0)).any(dim, keepdim=True)
    factor = 1 if scale is None else exact(torch.as_tensor(scale, dtype=torch.float64))
    value = (value * factor).where(keep, 0)
    flushed = info.tiny * (1 + 2 * g.abs().sum(dim, keepdim=True) * abs(factor))
    allowed = BASE_ERROR * info.eps * terms * abs(factor) + flushed
    allowed = allowed + _rounding(value, input.dtype, grad.dtype)
    return Expected(value, allowed.where(keep, 0))


def cross_entropy(input, target, weight=None, *, grad=None, dtype=None, **options):
    """The loss, and the input's gradient for the incoming gradient `grad` (ones by default)."""
    dtype = dtype or input.dtype
    info = torch.finfo(compute_dtype(dtype))
    dim = min(1, input.ndim - 1)
    x = exact(input.to(dtype))
    reduction = options.pop("reduction", "mean")
    t, kept, divisor = _target_distribution(x, dim, target, weight, **options)
    if reduction != "mean":
        divisor = 1

    log_p = _distribution(x, dim, dtype, log=True)
    loss, allowed = (
        (t * term).where((t != 0) & kept, 0).sum(dim) for term in (-log_p.value, log_p.allowed)
    )
    loss = loss.where(~(log_p.value.isnan() & kept).any(dim), math.nan)
    if reduction != "none":
        loss, allowed = loss.sum() / divisor, allowed.sum() / divisor
    allowed = allowed + ulp(loss, dtype) + info.tiny

    g = torch.ones_like(loss) if grad is None else exact(grad)
    g = (g.unsqueeze(dim) if reduction == "none" else g) / divisor
    p_total = log_p.value.exp() * t.sum(dim, keepdim=True)
    gradient = (g * (p_total - t)).where(kept, 0)
    terms = p_total * (BASE_ERROR - log_p.value).nan_to_num(posinf=0) + BASE_ERROR * t
    flushed = info.tiny * (1 + g.abs() * t.sum(dim, keepdim=True))
    rounding = _rounding(gradient, input.dtype, dtype)
    gradient_allowed = (g.abs() * info.eps * terms + flushed + rounding).where(kept, 0)
    return Expected(loss, allowed), Expected(gradient, gradient_allowed)


def _distribution(x, dim, dtype, log, safe=False):
    """Softmax of float64 logits, with the error allowed before any rounding to 16 bits."""
    if not x.numel():
        return Expected(x, x)
    peak = x.amax(dim, keepdim=True)
    shifted = x - peak
    # The rounding of that difference (by Knuth's two-sum) would use up half of float64's bound.
    taken = shifted - x
    lost = ((x - (shifted - taken)) - (peak + taken)).nan_to_num(0, 0, 0)
    exponentials = shifted.exp() * (1 + lost)
    # The sum leaves out one maximal element, so that its logarithm stays accurate near zero.
    is_peak = shifted == 0
    others = shifted.masked_fill(is_peak, -math.inf)
    ties = is_peak.sum(dim, keepdim=True) - 1
    rest = exponentials.masked_fill(is_peak, 0).sum(dim, keepdim=True) + ties
    value = shifted - rest.log1p() if log else exponentials / (1 + rest)
    value = value.where(peak.isfinite(), math.nan)
    if safe:
        value = value.where(peak != -math.inf, -math.inf if log else 0)

    gap = -shifted
    if log:
        gap = gap.where(~is_peak | (ties > 0), -others.amax(dim, keepdim=True))
    compute = compute_dtype(dtype)
    allowed = ((BASE_ERROR + gap) * torch.finfo(compute).eps * value.abs()).nan_to_num(0, 0)
    return Expected(value, allowed + _underflow(value, compute, log, x, dim))


def _rounding(gradient, input_dtype, dtype):
    """A gradient is rounded to the coarser dtype, and its subnormals may be zero but in float16."""
    tiny = torch.finfo(compute_dtype(input_dtype)).tiny
    return torch.maximum(ulp(gradient, input_dtype), ulp(gradient, dtype)).clamp(min=tiny)


def _underflow(value, compute, log, input, dim):
    """A probability below the smallest normal number may be zero.

    The log-probability of a row's peak is minus the sum of all the others, so it may lose each.
    """
    tiny = torch.finfo(compute).tiny
    if log:
        return torch.ones(input.shape, dtype=torch.float64).sum(dim, keepdim=True) * tiny
    return value.where(value < tiny * 1.0001, 0)  # the margin is the result's own error


def _target_distribution(x, dim, target, weight, ignore_index=-100, label_smoothing=0.0):
    """The weighted and smoothed targets, the rows that count, and what the mean divides by."""
    classes = x.shape[dim]
    weight = torch.ones(classes, dtype=torch.float64) if weight is None else exact(weight)
    along_classes = [classes] + [1] * (x.ndim - dim - 1)
    weight = weight.view(along_classes)
    if target.is_floating_point():
        q, kept = exact(target), torch.tensor(True)
        divisor = math.prod(x.shape[:dim] + x.shape[dim + 1 :])
    else:
        target = target.cpu().long().unsqueeze(dim)
        kept = target != ignore_index
        q = ((target == torch.arange(classes).view(along_classes)) & kept).double()
        divisor = (q * weight).sum()
    return weight * ((1 - label_smoothing) * q + label_smoothing / classes), kept, divisor
