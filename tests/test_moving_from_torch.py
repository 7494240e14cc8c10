"""Code written for torch works once its names are replaced."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import torch_softmax_ext as ext
from tests.support import class_targets


@pytest.mark.parametrize(
    ("ours", "stock"),
    [(ext.cross_entropy, F.cross_entropy), (ext.CrossEntropyLoss, nn.CrossEntropyLoss)],
)
def test_the_loss_has_the_parameters_of_torch_and_then_dtype(ours, stock):
    *shared, last, expected = [
        *((p.name, p.kind, p.default) for p in inspect.signature(ours).parameters.values()),
        [(p.name, p.kind, p.default) for p in inspect.signature(stock).parameters.values()],
    ]
    assert shared == expected
    assert last == ("dtype", inspect.Parameter.KEYWORD_ONLY, None)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("size_average", [None, True, False])
@pytest.mark.parametrize("reduce", [None, True, False])
def test_positional_arguments_mean_what_they_do_in_torch(size_average, reduce):
    class Subclass(ext.CrossEntropyLoss):
        def __init__(self, *arguments):
            super().__init__(*arguments)

    input, target = torch.randn(6, 3, dtype=torch.float64), torch.arange(6) % 3
    arguments = torch.rand(3, dtype=torch.float64), size_average, 1, reduce, "sum", 0.1
    expected = F.cross_entropy(input, target, *arguments)
    torch.testing.assert_close(ext.cross_entropy(input, target, *arguments), expected)
    torch.testing.assert_close(Subclass(*arguments)(input, target), expected)


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "CrossEntropyLoss"])
def test_a_module_is_an_instance_of_its_namesake(name):
    assert isinstance(getattr(ext, name)(), getattr(nn, name))


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps", "mtia"])
def test_autocast_gives_float32_on_every_device_where_torch_does(function, kind):
    with FakeTensorMode():
        input = torch.empty(4, 5, dtype=torch.float16, device=kind)
        target = torch.empty(4, dtype=torch.int64, device=kind)
        torch.set_autocast_enabled(kind, True)
        try:
            results = [function(input), function(input, scale=torch.tensor(2.0))]
            results += [ext.cross_entropy(input, target), input.softmax(-1)]
        finally:
            torch.set_autocast_enabled(kind, False)
    assert {result.dtype for result in results} == {torch.float32}


@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "node_creation_hook"), reason="this torch has no such hook"
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_node_creation_hook_sees_each_node_once(function, dtype):
    input = torch.randn(4, 5, dtype=dtype, requires_grad=True)
    scale, target, seen = torch.tensor(2.0, requires_grad=True), class_targets(input), []
    with torch.autograd.graph.node_creation_hook(seen.append):
        results = [function(input), function(input, scale=scale)]
        results += [ext.cross_entropy(input, target), ext.softmax_output(input, target)]
    assert [seen.count(result.grad_fn) for result in results] == [1] * 4


def test_logits_that_are_written_before_the_backward_pass_are_noticed():
    logits = torch.randn(4, 5, requires_grad=True) * 2
    loss = ext.cross_entropy(logits, class_targets(logits))
    logits.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
