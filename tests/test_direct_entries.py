"""The functions' direct entries mean the same as calls through `torch.ops`."""

from types import BuiltinFunctionType

import pytest
import torch

import torch_softmax_ext as ext
from tests.support import assert_identical
from torch_softmax_ext import _C

ops = torch.ops.softmax_ext


def test_only_the_packet_chooses_the_overload_for_a_tensor_scale():
    input, scale = torch.randn(2, 5), torch.tensor(2.0)
    assert_identical(ops.softmax(input, -1, scale=scale), ext.softmax(input, scale=2))
    with pytest.raises(RuntimeError, match="scale"):
        ops.softmax.default(input, -1, scale=scale)


def test_the_import_leaves_torch_s_parser_in_place():
    assert isinstance(ops.softmax._op, BuiltinFunctionType)
    assert isinstance(ops.softmax.default._op, BuiltinFunctionType)


@pytest.mark.parametrize("scale", [None, 2, 0.3, torch.tensor([[0.5], [2.0]])], ids=str)
@pytest.mark.parametrize("dim", [-1, (0, 1), [1]], ids=str)
def test_the_softmax_entries_agree_with_the_parser(function, scale, dim):
    input, mask, name = torch.randn(2, 5), torch.arange(5) > 0, function.__name__
    arguments = input, dim, torch.float64, scale, mask, True, None, torch.preserve_format
    assert_identical(getattr(_C, name)(*arguments), getattr(ops, name)(*arguments))


def test_the_loss_entry_agrees_with_the_parser():
    tensors = torch.randn(3, 5), torch.tensor([0, 1, 4]), torch.rand(5)
    options = {"ignore_index": 1, "reduction": "none", "label_smoothing": 0.1, "dtype": None}
    expected = ops.cross_entropy(*tensors, **options)
    assert_identical(_C.cross_entropy(*tensors, *options.values()), expected)


def test_an_entry_declines_a_call_that_lacks_an_argument():
    assert _C.softmax(torch.randn(2, 5), -1) is NotImplemented
