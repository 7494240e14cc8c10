"""The `nn.Module` forms, and files that hold them."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import torch_softmax_ext as ext
from tests.support import DATA, assert_identical, class_targets, value_and_gradient

SOFTMAX_OPTIONS = [
    {},
    {"dim": 0, "dtype": torch.float64},
    {"dim": (0, 2), "scale": 0.3, "memory_format": torch.preserve_format},
    {"scale": torch.tensor(2.0), "mask": torch.tensor([False, True, True]), "is_causal": True},
    {"mask": torch.tensor([[False], [True], [True], [True]]), "safe": False},
]
LOSS_OPTIONS = [
    {},
    {"weight": torch.arange(4.0), "ignore_index": 1, "reduction": "none"},
    {"label_smoothing": 0.1, "dtype": torch.float64},
]


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def copies(module):
    pickled = pickle.loads(pickle.dumps(module))
    return [module, copy.deepcopy(module), pickled, saved_and_loaded(module)]


@pytest.mark.parametrize("options", SOFTMAX_OPTIONS, ids=lambda options: " ".join(options))
def test_a_softmax_module_and_its_copies_are_the_function(function, options):
    input = torch.randn(2, 3, 4).mT
    expected = function(input, **options)
    for module in copies({ext.softmax: ext.Softmax}.get(function, ext.LogSoftmax)(**options)):
        assert_identical(module(input), expected)
        assert module(input).stride() == expected.stride()


@pytest.mark.parametrize("options", LOSS_OPTIONS, ids=lambda options: " ".join(options))
def test_a_loss_module_and_its_copies_are_the_function(options):
    input = torch.randn(5, 4, 3)
    target = class_targets(input)
    for module in copies(ext.CrossEntropyLoss(**options)):
        assert_identical(module(input, target), ext.cross_entropy(input, target, **options))


def test_a_softmax_output_module_and_its_copies_are_the_function():
    data, label = torch.randn(2, 3, 4), torch.tensor([[0, 1, 2, 1]] * 2)
    options = {"multi_output": True, "grad_scale": 2.0, "use_ignore": True, "ignore_label": 1}
    expected = value_and_gradient(lambda x: ext.softmax_output(x, label, **options), data)
    for module in copies(ext.SoftmaxOutput(**options)):
        assert_identical(value_and_gradient(lambda x, m=module: m(x, label), data), expected)


def test_a_mask_given_to_the_call_replaces_that_of_the_module():
    module = ext.Softmax(mask=torch.tensor([True, False]))
    assert module(torch.zeros(2)).tolist() == [1, 0]
    assert module(torch.zeros(2), torch.tensor([False, True])).tolist() == [0, 1]


def test_an_option_may_be_changed_after_construction():
    module, input = ext.Softmax(), torch.randn(3, 4)
    module.dim, module.scale = 0, 2.0
    assert_identical(module(input), ext.softmax(input, 0, scale=2.0))


def test_tensor_options_move_with_the_module_and_parameters_learn():
    module = ext.Softmax(scale=nn.Parameter(torch.tensor(2.0)), mask=torch.randn(4)).double()
    assert [name for name, _ in module.named_parameters()] == ["scale"]
    assert module.mask.dtype == torch.float64
    module(torch.randn(4, dtype=torch.float64))[0].backward()
    assert module.scale.grad != 0


def test_state_dicts_are_those_of_the_stock_modules():
    assert not ext.Softmax().state_dict()
    assert not ext.CrossEntropyLoss().state_dict()
    module = ext.CrossEntropyLoss(torch.ones(3))
    module.load_state_dict(nn.CrossEntropyLoss(torch.arange(3.0)).state_dict())
    assert module.weight.tolist() == [0, 1, 2]


def test_repr_shows_what_is_not_the_default():
    assert repr(ext.Softmax()) == "Softmax(dim=-1)"
    assert repr(ext.LogSoftmax(1, is_causal=True)) == "LogSoftmax(dim=1, is_causal=True)"
    assert repr(ext.CrossEntropyLoss(reduction="sum")) == "CrossEntropyLoss(reduction='sum')"


def assert_stored_results(softmax, log_softmax, loss):
    """What the files that release 0.1 wrote must give. They are never written again."""
    input, target = torch.arange(12.0).sin().view(3, 4), torch.tensor([0, 3, 1])
    hidden = torch.ones(3, 4, dtype=torch.bool).triu(1)
    stock_loss = nn.CrossEntropyLoss(torch.arange(1.0, 5), ignore_index=1, label_smoothing=0.1)
    torch.testing.assert_close(
        softmax(input), (input / 2).masked_fill(hidden, -torch.inf).softmax(1)
    )
    torch.testing.assert_close(log_softmax(input), input.log_softmax(0, torch.float64))
    torch.testing.assert_close(loss(input, target), stock_loss(input, target))


def test_modules_pickled_by_the_first_release_still_open():
    *modules, softmax_output = torch.load(DATA / "modules-0.1.pt", weights_only=False)
    assert_stored_results(*modules)
    results = value_and_gradient(lambda x: softmax_output(x, torch.tensor([1])), torch.zeros(1, 2))
    assert [result.tolist() for result in results] == [[[0.5, 0.5]], [[1, -1]]]


def test_a_program_exported_by_the_first_release_still_opens():
    program = torch.export.load(DATA / "program-0.1.pt2").module()
    target = torch.zeros(3, dtype=torch.int64)
    assert_stored_results(
        lambda x: program(x, target)[0], lambda x: program(x, target)[1], lambda *a: program(*a)[2]
    )
