"""Generated calls, exported and run by ONNX Runtime, have eager's dtype and shape and are right.

Each case is a function of its number alone, and many share a file because an export is slow.
"""

from dataclasses import dataclass
from itertools import batched
from random import Random

import pytest
import torch

import torch_softmax_ext as ext
from tests import reference
from tests.integrations.exports import each_exporter, export, run, strict_warnings
from tests.support import DTYPES, INF, NAN

pytestmark = [each_exporter, *strict_warnings]

INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
CASES_IN_A_FILE = 30


@dataclass
class Call:
    number: int
    function: object
    tensors: dict
    options: dict

    def __str__(self):
        tensors = {name: f"{x.dtype}{list(x.shape)}" for name, x in self.tensors.items()}
        return f"case {self.number}: {self.function.__name__} of {tensors} with {self.options}"


def draw_logits(random, shape, dtype):
    logits = torch.randn(shape, dtype=torch.float64) * 3 + random.choice([0, 0, 100])
    share = random.choice([0, 0, 0.2, 0.7]) if dtype.is_floating_point else 0
    special = random.choice([-INF] * 6 + [INF, NAN])
    return logits.masked_fill(torch.rand(shape) < share, special).to(dtype)


def draw_input(random, shape):
    dtype = random.choice([None] * 6 + DTYPES)
    others = [torch.bool, *INTEGERS] if dtype and random.random() < 0.3 else DTYPES
    return {"input": draw_logits(random, shape, random.choice(others))}, {"dtype": dtype}


def draw_broadcasting(random, shape):
    return [random.choice([size, size, 1]) for size in shape][random.randint(0, len(shape)) :]


def draw_softmax(random, shape):
    shape = shape[random.choice([0, 0, 1]) :]
    tensors, options = draw_input(random, shape)
    rank = max(1, len(shape))
    dims = [dim - random.choice([0, rank]) for dim in range(rank)]
    options["dim"] = random.choice(
        [random.choice(dims), random.sample(dims, random.randint(1, rank))]
    )
    options["safe"] = random.choice([None, None, True, False])
    options["is_causal"] = rank > 1 and random.random() < 0.3
    if random.random() < 0.25:
        dtype = random.choice([*DTYPES, torch.int32, torch.bool])
        tensors["scale"] = (torch.rand(draw_broadcasting(random, shape)) * 3).to(dtype)
    else:
        options["scale"] = random.choice([None, None, 0.3, 2, -0.7, 0, 1 + 1e-6, 1e-9])
    if random.random() < 0.25:
        tensors["mask"] = torch.rand(draw_broadcasting(random, shape)) < 0.6
    elif random.random() < 0.3:
        tensors["mask"] = draw_logits(
            random, draw_broadcasting(random, shape), random.choice(DTYPES)
        )
    return random.choice([ext.softmax, ext.log_softmax]), tensors, options


def draw_loss(random, shape):
    dim = min(1, len(shape) - 1)
    classes = max(1, shape[dim])
    shape, rows = [*shape[:dim], classes, *shape[dim + 1 :]], shape[:dim] + shape[dim + 1 :]
    tensors, options = draw_input(random, shape)
    options["reduction"] = random.choice(["none", "mean", "sum"])
    options["label_smoothing"] = random.choice([0, 0, 0.1, 0.1, 1, 1e-9])
    if random.random() < 0.3:
        target = (torch.rand(shape) * (torch.rand(shape) < 0.6)).to(random.choice(DTYPES))
    else:
        dtype = random.choice(INTEGERS)
        ignored = options["ignore_index"] = random.choice([-100, 0, 100, 256])
        target = torch.randint(classes, rows or random.choice([[], [1]]))
        if torch.iinfo(dtype).min <= ignored <= torch.iinfo(dtype).max:
            target[torch.rand(target.shape) < random.choice([0, 0.3, 0.3, 1])] = ignored
        target = target.to(dtype)
    tensors["target"] = target
    if random.random() < 0.6:
        weight = (torch.rand(classes) + 0.1) * (torch.rand(classes) < 0.6)
        tensors["weight"] = weight.to(random.choice(DTYPES))
    return ext.cross_entropy, tensors, options


def draw_softmax_output(random, shape):
    modes = ["preserve_shape", "out_grad"] + ["multi_output"] * (len(shape) > 1)
    data, mode = draw_logits(random, shape, random.choice(DTYPES)), random.choice(modes)
    rows = {"preserve_shape": shape[:-1], "multi_output": shape[:1] + shape[2:]}.get(
        mode, shape[:1]
    )
    label = torch.zeros(random.choice([rows, shape]), dtype=random.choice(DTYPES + INTEGERS))
    options = {mode: True, "use_ignore": label.ndim < data.ndim, "ignore_label": 0}
    return ext.softmax_output, {"data": data, "label": label}, options


def draw(number, sizes, variant=0):
    """The variants of a case have other sizes and values, and are alike in all else."""
    random, shapes = Random(number), Random(f"{number} {variant}")
    torch.manual_seed(shapes.getrandbits(32))
    shape = [shapes.choice(sizes) for _ in range(random.randint(1, 4))]
    kind = random.choice([draw_softmax] * 4 + [draw_loss] * 4 + [draw_softmax_output])
    return Call(number, *kind(random, shape))


def in_float64(call, dtype):
    tensors, options = dict(call.tensors), call.options
    if call.function is ext.cross_entropy:
        tensors["input"] = tensors["input"].to(dtype)
        if tensors["input"].ndim == 1 and not tensors["target"].is_floating_point():
            tensors["target"] = tensors["target"].reshape(())
        return reference.cross_entropy(**tensors, **options)[0].value
    if call.function is not ext.softmax_output:
        return reference.softmax(**tensors, **options, log=call.function is ext.log_softmax).value
    data = tensors["data"]
    dim = 1 if "multi_output" in options else -1
    if "out_grad" in options:
        return reference.softmax(data.unsqueeze(-1).flatten(1)).value.view(data.shape)
    return reference.softmax(data, dim).value


def check(call, actual):
    eager = call.function(**call.tensors, **call.options)
    assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape), str(call)
    # A runtime's log-probabilities have an absolute error near zero, which a sum adds up.
    value = in_float64(call, eager.dtype)
    is_sum = call.options.get("reduction") == "sum"
    floor = call.tensors["target"].numel() if is_sum else 1
    error = reference.BASE_ERROR * torch.finfo(reference.compute_dtype(eager.dtype)).eps
    expected = reference.Expected(
        value, error * (floor + value.abs()) + reference.ulp(value, eager.dtype)
    )
    try:
        expected.check(eager)
        expected.check(actual)
    except AssertionError as failure:
        pytest.fail(f"{call}: {failure}")


def inputs_of(calls):
    return [tensor for call in calls for tensor in call.tensors.values()]


def export_calls(calls, dynamo, dynamic):
    def function(*inputs):
        remaining = iter(inputs)
        return [
            call.function(**{name: next(remaining) for name in call.tensors}, **call.options)
            for call in calls
        ]

    return export(function, inputs_of(calls), dynamo, dynamic)


def check_calls(model, calls):
    for call, actual in zip(calls, run(model, inputs_of(calls)), strict=True):
        check(call, actual)


ANY_SIZE = [0, 1, 2, 3, 4, 5, 9]


@pytest.mark.parametrize("files", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_fixed_sizes(dynamo, files):
    for numbers in batched(range(files * CASES_IN_A_FILE), CASES_IN_A_FILE):
        calls = [draw(number, ANY_SIZE) for number in numbers]
        check_calls(export_calls(calls, dynamo, dynamic=False), calls)


@pytest.mark.parametrize("files", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_dynamic_sizes(dynamo, files):
    for numbers in batched(range(10_000, 10_000 + files * CASES_IN_A_FILE), CASES_IN_A_FILE):
        # torch.export takes a size of 0 or 1 in its example for a fixed one.
        examples = [draw(number, ANY_SIZE[2:] if dynamo else ANY_SIZE) for number in numbers]
        model = export_calls(examples, dynamo, dynamic=True)
        for variant in range(1, 9):
            check_calls(model, [draw(number, ANY_SIZE, variant) for number in numbers])
