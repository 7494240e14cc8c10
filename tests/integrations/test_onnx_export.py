"""Both of torch's exporters write standard nodes, on which ONNX Runtime agrees with eager."""

import pytest
import torch
from torch import nn

import torch_softmax_ext as ext
from tests import reference
from tests.integrations.exports import each_exporter, export, run, strict_warnings
from tests.support import INF

pytestmark = strict_warnings


def assert_agrees(model, function, inputs):
    torch.testing.assert_close(run(model, inputs), function(*inputs), equal_nan=True)


def check(function, inputs, dynamo):
    assert_agrees(export(function, inputs, dynamo), function, inputs)


@each_exporter
def test_a_plain_call_is_one_node(dynamo):
    modules = nn.Sequential(ext.Softmax(1), ext.LogSoftmax())
    model = export(modules, (torch.randn(2, 3, 4),), dynamo)
    assert [node.op_type for node in model.graph.node] == ["Softmax", "LogSoftmax"]


@pytest.mark.parametrize("op", [ext.softmax, ext.log_softmax])
@each_exporter
def test_every_option(op, dynamo):
    def function(x, keep, bias, scale):
        return [
            op(x, 0),
            op(x, (1, 2)),
            op(x, (-1, 0), scale=-0.5),
            op(x, -1, torch.float64),
            op(x, -1, torch.float16),
            op(x.half(), scale=0.3, mask=bias),
            op(x, scale=scale, mask=keep, is_causal=True),
            op(x, 1, mask=bias),
            op(x, (1, 2), mask=keep),
            op(x, mask=keep, safe=False),
            op(x + bias, safe=True),
            op(x.transpose(1, 2), memory_format=torch.preserve_format),
            op(x[0, 0, 0]),
        ]

    keep, bias = torch.rand(2, 3, 4) > 0.3, torch.randn(3, 4)
    keep[0], bias[1], bias[0, 2] = False, -INF, -INF
    check(function, (torch.randn(2, 3, 4), keep, bias, torch.rand(2, 1, 1)), dynamo)


@each_exporter
def test_the_loss(dynamo):
    module = ext.CrossEntropyLoss(torch.rand(5), label_smoothing=0.1)

    def function(x, classes, probabilities, weight):
        hidden = x.masked_fill(probabilities == 0, -INF)
        return [
            ext.cross_entropy(x, classes),
            ext.cross_entropy(x, classes, weight, reduction="none", label_smoothing=0.2),
            ext.cross_entropy(x[:, :, 1], classes[:, 1], weight, ignore_index=2, reduction="sum"),
            ext.cross_entropy(x[1, :, 1], classes[1, 1]),
            ext.cross_entropy(x.half(), classes, dtype=torch.float32),
            ext.cross_entropy(x, probabilities, weight, label_smoothing=0.2),
            ext.cross_entropy(hidden, probabilities, reduction="none"),
            ext.cross_entropy(x, torch.full_like(classes, -100)),
            module(x, classes),
        ]

    classes = torch.tensor([[-100, 2], [4, 0], [1, 3]])
    probabilities = torch.rand(3, 5, 2)
    probabilities[:, 0] = 0
    check(function, (torch.randn(3, 5, 2), classes, probabilities, torch.rand(5)), dynamo)


@pytest.mark.parametrize(
    ("shape", "label_shape", "options"),
    [
        ((3, 5), (3,), {}),
        ((3,), (3,), {}),
        ((3, 2, 4), (3,), {}),
        ((3, 2, 4), (3, 4), {"multi_output": True}),
        ((3, 2, 4), (3, 2), {"preserve_shape": True}),
    ],
)
@each_exporter
def test_softmax_output(dynamo, shape, label_shape, options):
    def function(data, label):
        return [ext.softmax_output(data, label, **options) + label.sum()]

    check(function, (torch.randn(shape), torch.ones(label_shape)), dynamo)


@each_exporter
def test_no_size_is_frozen(dynamo):
    def function(x, classes):
        return [
            ext.softmax(x, is_causal=True),
            ext.log_softmax(x, (0, 2)),
            ext.softmax(x, scale=x.shape[-1] ** -0.5),
            ext.cross_entropy(x, classes, label_smoothing=0.1),
        ]

    model = export(function, (torch.randn(2, 3, 4), torch.randint(3, (2, 4))), dynamo, dynamic=True)
    assert_agrees(model, function, (torch.randn(5, 7, 6), torch.randint(7, (5, 6))))


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda x: ext.softmax(x, (0, 0)), "dim"),
        (lambda x: ext.softmax(x, mask=x.long()), "mask"),
        (lambda x: ext.cross_entropy(x, x, reduction="average"), "reduction"),
    ],
    ids=["dim", "mask", "reduction"],
)
@each_exporter
def test_a_bad_argument_is_refused_and_not_exported(function, argument, dynamo):
    with pytest.raises((ValueError, TypeError, torch.onnx.OnnxExporterError), match=argument):
        export(function, (torch.randn(2, 3),), dynamo)


@each_exporter
def test_a_class_of_weight_zero_may_have_a_logit_of_minus_infinity(dynamo):
    def function(x, classes, weight):
        return ext.cross_entropy(x, classes, weight, label_smoothing=0.1, reduction="none")

    x = torch.tensor([[-INF, 1, 2], [-INF, 2, 0]])
    inputs = x, torch.tensor([0, 2], dtype=torch.int32), torch.tensor([0.0, 1, 2])
    (loss,) = run(export(function, inputs, dynamo), inputs)
    assert loss.isfinite().all()
    reference.cross_entropy(*inputs, label_smoothing=0.1, reduction="none")[0].check(loss)


def losses(x, target):
    return [ext.cross_entropy(x, target, reduction=each) for each in ("none", "mean", "sum")]


def widened(x, scale):
    return [ext.softmax(x, dtype=torch.float32, scale=scale)]


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize(
    ("function", "inputs", "argument"),
    [
        (losses, (torch.eye(3), torch.tensor([0, 2, 1], dtype=torch.uint16)), "target"),
        (losses, (torch.ones(3, 0), torch.full((3,), -100)), "input"),
        (losses, (torch.ones(3, 0), torch.ones(3, 0)), "input"),
        (widened, (torch.eye(3), torch.tensor(2, dtype=torch.uint32)), "scale"),
        (lambda x, scale: widened(torch.complex(x, -x), scale), (torch.eye(3),) * 2, "input"),
    ],
    ids=["uint16", "no classes", "no probabilities", "uint32", "complex"],
)
@each_exporter
def test_what_only_the_default_exporter_takes(function, inputs, argument, dynamo):
    if dynamo:
        check(function, inputs, dynamo)
    else:
        with pytest.raises((TypeError, ValueError), match=f"^{argument} .* only dynamo=True"):
            export(function, inputs, dynamo)


def test_a_tuple_of_dims_before_opset_14_needs_an_input_that_is_not_empty():
    def function(x):
        return [ext.softmax(x, (0, 2))]

    inputs = (torch.randn(2, 3, 4),)
    assert_agrees(export(function, inputs, dynamo=False, opset_version=13), function, inputs)
    with pytest.raises(ValueError, match="dim of an empty input needs opset_version 14"):
        export(function, (torch.ones(2, 3, 0),), dynamo=False, opset_version=13)
