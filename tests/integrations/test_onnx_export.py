"""Both of torch's exporters write standard nodes, on which ONNX Runtime agrees with eager."""

import io

import pytest
import torch
from torch import nn

import torch_softmax_ext as ext
from tests.integrations.graphs import INF

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

pytestmark = [
    pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"]),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs, dynamo, dynamic=False):
    names = [f"input{index}" for index in range(len(inputs))]
    options = {"input_names": names, "dynamo": dynamo, "verbose": False}
    if dynamic and dynamo:
        options["dynamic_shapes"] = (tuple([torch.export.Dim.AUTO] * x.ndim for x in inputs),)
    elif dynamic:
        options["dynamic_axes"] = {
            name: {dim: f"{name}_{dim}" for dim in range(x.ndim)}
            for name, x in zip(names, inputs, strict=True)
        }
    file = None if dynamo else io.BytesIO()
    program = torch.onnx.export(Model(function).eval(), inputs, file, **options)
    model = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    return model


def assert_agrees(model, function, inputs):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = session.run(None, {f"input{index}": x.numpy() for index, x in enumerate(inputs)})
    torch.testing.assert_close(
        list(map(torch.from_numpy, outputs)), function(*inputs), equal_nan=True
    )


def check(function, inputs, dynamo):
    assert_agrees(export(function, inputs, dynamo), function, inputs)


def test_a_plain_call_is_one_node(dynamo):
    modules = nn.Sequential(ext.Softmax(1), ext.LogSoftmax())
    model = export(modules, (torch.randn(2, 3, 4),), dynamo)
    assert [node.op_type for node in model.graph.node] == ["Softmax", "LogSoftmax"]


@pytest.mark.parametrize("op", [ext.softmax, ext.log_softmax])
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
def test_softmax_output(dynamo, shape, label_shape, options):
    def function(data, label):
        return [ext.softmax_output(data, label, **options) + label.sum()]

    check(function, (torch.randn(shape), torch.ones(label_shape)), dynamo)


def test_no_size_is_frozen(dynamo):
    def function(x, classes):
        return [
            ext.softmax(x, is_causal=True),
            ext.log_softmax(x, (0, 2)),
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
def test_a_bad_argument_is_refused_and_not_exported(function, argument, dynamo):
    with pytest.raises((ValueError, TypeError, torch.onnx.OnnxExporterError), match=argument):
        export(function, (torch.randn(2, 3),), dynamo)
