"""Outside suites: ONNX's conformance cases and torch's OpInfo samples."""

import warnings

import numpy as np
import pytest
import torch

import torch_softmax_ext as ext
from tests import reference
from tests.support import each_dtype, value_and_gradient

ONNX_CASE_COUNT = 73  # as of onnx 1.24


@pytest.fixture(scope="module")
def onnx_cases():
    loader = pytest.importorskip("onnx.backend.test.loader")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # from generating the other operators' cases
        cases = loader.load_model_tests(kind="node")
    prefixes = ("test_softmax_", "test_logsoftmax_", "test_sce_")
    return [c for c in cases if c.name.startswith(prefixes) and "_expanded" not in c.name]


def run_onnx_node(node, inputs):
    from onnx.helper import get_attribute_value

    options = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type != "SoftmaxCrossEntropyLoss":
        function = {"Softmax": ext.softmax, "LogSoftmax": ext.log_softmax}[node.op_type]
        return [function(*inputs, options.get("axis", -1))]
    options["reduction"] = options.get("reduction", b"mean").decode()
    results = ext.cross_entropy(*inputs, **options), ext.log_softmax(inputs[0], 1)
    return results[: len(node.output)]


def test_onnx_conformance_cases_pass(onnx_cases, device):
    assert len(onnx_cases) >= ONNX_CASE_COUNT
    for case in onnx_cases:
        (node,) = case.model.graph.node
        for inputs, outputs in case.data_sets:
            results = run_onnx_node(node, [torch.tensor(array, device=device) for array in inputs])
            for result, expected in zip(results, outputs, strict=True):
                np.testing.assert_allclose(
                    result.cpu().numpy(),
                    expected,
                    case.rtol,
                    case.atol,
                    err_msg=case.name,
                    strict=True,
                )


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    # Importing torch's test utilities would freeze the flags of torch.backends for later tests.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def samples(op_db, name, device, dtype):
    found = [
        (op, sample)
        for op in op_db
        if op.name == name
        for sample in op.sample_inputs(device.type, dtype)
    ]
    assert found
    return found


@each_dtype
def test_softmax_opinfo_samples_pass(op_db, function, device, dtype):
    for op, sample in samples(op_db, function.__name__, device, dtype):
        output, stock = (f(sample.input, *sample.args, **sample.kwargs) for f in (function, op))
        assert output.dtype == stock.dtype
        log = function is ext.log_softmax
        reference.softmax(sample.input, *sample.args, **sample.kwargs, log=log).check(output)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cross_entropy_opinfo_samples_pass(op_db, device, dtype):
    for op, sample in samples(op_db, "nn.functional.cross_entropy", device, dtype):
        ours, stock = (
            value_and_gradient(lambda x, f=f, s=sample: f(x, *s.args, **s.kwargs), sample.input)
            for f in (ext.cross_entropy, op)
        )
        torch.testing.assert_close(ours, stock, equal_nan=True)
