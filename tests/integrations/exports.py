"""Exports a function to ONNX with either of torch's exporters, and runs the file."""

import ctypes
import io

import pytest
import torch
from torch import nn

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
strict_warnings = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    # This warning means that a size or a value was frozen into the file.
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs, dynamo, dynamic=False, **options):
    """The ONNX model, which is checked to be valid and to hold standard nodes only."""
    names = [f"input{index}" for index in range(len(inputs))]
    options |= {"input_names": names, "dynamo": dynamo, "verbose": False}
    if dynamic and dynamo:
        # A dim that broadcasts must stay fixed, as for torch's own ops.
        auto = torch.export.Dim.AUTO
        shapes = ([auto if size > 1 else None for size in x.shape] for x in inputs)
        options["dynamic_shapes"] = (tuple(shapes),)
    elif dynamic:
        options["dynamic_axes"] = {
            name: {dim: f"{name}_{dim}" for dim in range(x.ndim)}
            for name, x in zip(names, inputs, strict=True)
        }
    file = None if dynamo else io.BytesIO()
    program = torch.onnx.export(Model(function).eval(), tuple(inputs), file, **options)
    model = program.model_proto if dynamo else onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    return model


def run(model, inputs):
    """ONNX Runtime's results. Tensors cross as bytes, since NumPy has no bfloat16."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feed = {}
    for each in model.graph.input:
        tensor = inputs[int(each.name.removeprefix("input"))].contiguous()
        feed[each.name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            tensor.view(_INTEGERS[tensor.itemsize]).numpy(), each.type.tensor_type.elem_type
        )
    return [_tensor(value) for value in session.run_with_ort_values(None, feed)]


_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.FLOAT16: torch.float16,
    onnx.TensorProto.BFLOAT16: torch.bfloat16,
}


def _tensor(value):
    tensor = torch.empty(value.shape(), dtype=_FLOATS[value.element_type()])
    ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor
