"""Generated calls against float64, over shapes, strides, offsets, dtypes and options.

Each case is a function of its number alone. `--generated-cases 100000` runs more of them, and
`--generated-seed N --generated-cases 1` repeats case N.
"""

import math
from random import Random

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import DTYPES, INF, NAN, class_targets, restrided, verify_loss, verify_softmax

# The interpreter is about this much slower a case, so it takes this share of them.
INTERPRETER_SLOWDOWN = 8


def draw_shape(random, least_rank, most_elements):
    """Sizes that cluster at 1 and around powers of two, where kernels change their path."""
    shape, room = [], most_elements ** random.uniform(0.3, 1)
    for _ in range(random.randint(least_rank, random.choice([2, 3, 5]))):
        size = room ** random.random()
        if random.random() < 0.4:
            size = 2 ** round(math.log2(size)) + random.randint(-1, 1)
        shape.append(max(1, int(size)))
        room = max(1, room / shape[-1])
    random.shuffle(shape)
    return shape


def draw_layout(random, tensor):
    if random.random() < 0.4:
        return tensor
    tensor = restrided(
        tensor,
        random.choice([None, random.sample(range(tensor.ndim), tensor.ndim)]),
        step=random.choice([1, 1, 1, 2]),
        padding=random.choice([0, 0, 0, 1, 5]),
        offset=random.randrange(18),
    )
    if tensor.ndim and random.random() < 0.15:
        tensor = tensor.narrow(random.randrange(tensor.ndim), 0, 1).expand_as(tensor)
    return tensor


def draw_logits(random, shape, device):
    logits = torch.randn(shape, dtype=torch.float64) * random.choice([0.01, 1, 1, 5, 30, 1000])
    logits += random.choice([0, 0, 0, -300, 10_000])
    if random.random() < 0.15:
        logits = logits.round()
    if random.random() < 0.2:
        logits[torch.rand(shape) < random.random()] = -INF
    if random.random() < 0.1:
        logits.view(-1)[random.randrange(logits.numel())] = random.choice([NAN, INF])
    return draw_layout(random, logits.to(device, random.choice(DTYPES)))


def draw_broadcasting(random, input):
    shape = [random.choice([size, size, 1]) for size in input.shape]
    return torch.randn(shape[random.choice([0, random.randint(0, input.ndim)]) :]).to(input.device)


def draw_softmax(random, input, dtype):
    dims = [d - random.choice([0, input.ndim]) for d in range(input.ndim)]
    dim = random.choice([-1, random.choice(dims), tuple(random.sample(dims, min(2, len(dims))))])
    options = {"dim": dim, "dtype": dtype, "safe": random.choice([None, None, True, False])}
    if random.random() < 0.3:
        options["memory_format"] = torch.preserve_format
    if random.random() < 0.3:
        options["scale"] = random.choice([0.125, random.uniform(-2, 2)])
    elif random.random() < 0.05:
        options["scale"] = draw_broadcasting(random, input)
    if random.random() < 0.4:
        values = draw_broadcasting(random, input)
        keep, kind = values > random.uniform(-2, 1), random.choice([torch.bool] * 3 + DTYPES)
        mask = keep if kind == torch.bool else values.masked_fill(~keep, -INF).to(kind)
        options["mask"] = draw_layout(random, mask)
    if input.ndim > 1 and random.random() < 0.25:
        options["is_causal"] = True
    options["grad"] = draw_layout(
        random, torch.randn(input.shape).to(input.device, dtype or input.dtype)
    )
    return {"function": random.choice([ext.softmax, ext.log_softmax]), "input": input, **options}


def draw_loss(random, input, dtype):
    like = {"device": input.device, "dtype": dtype or input.dtype}
    classes = input.shape[min(1, input.ndim - 1)]
    options = {"dtype": dtype, "reduction": random.choice(["none", "none", "mean", "sum"])}
    if random.random() < 0.3:
        target = (torch.rand(input.shape) * (torch.rand(input.shape) < 0.7)).to(**like)
    else:
        target = class_targets(input)
        options["ignore_index"] = random.choice([-100, random.randrange(classes)])
        target[torch.rand(target.shape) < random.choice([0, 0.3])] = options["ignore_index"]
    if random.random() < 0.4:
        options["weight"] = draw_layout(random, (torch.rand(classes) + 0.1).to(**like))
    if random.random() < 0.4:
        options["label_smoothing"] = random.choice([0.1, random.random()])
    return {"input": input, "target": draw_layout(random, target), **options}


def describe(value):
    if torch.is_tensor(value):
        return f"{value.dtype}{list(value.shape)} with strides {value.stride()}"
    return getattr(value, "__name__", value)


def test_generated_calls_agree_with_float64(device, backend, pytestconfig, set_threads):
    first, count = (pytestconfig.getoption(name) for name in ("generated_seed", "generated_cases"))
    if backend == "interpreter":
        count = math.ceil(count / INTERPRETER_SLOWDOWN)
    for number in range(first, first + count):
        random = Random(number)
        torch.manual_seed(number)
        set_threads(random.choice([1, 1, 1, 2]))
        shape = draw_shape(random, 1, 3000 if backend == "interpreter" else 300_000)
        draw, verify = random.choice(
            [(draw_softmax, verify_softmax)] * 2 + [(draw_loss, verify_loss)]
        )
        call = draw(random, draw_logits(random, shape, device), random.choice([None] * 8 + DTYPES))
        try:
            verify(**call)
        except Exception as error:
            arguments = "".join(f"\n  {name}: {describe(value)}" for name, value in call.items())
            pytest.fail(f"case {number}: {error}{arguments}")
