"""A tensor whose storage was freed, as sharding and offloading leave it, is refused by name."""

from functools import partial

import pytest
import torch

import torch_softmax_ext as ext

each_size = pytest.mark.parametrize("kept", [0, 0.5], ids=["freed", "shrunk"])


def shrink(tensor, kept):
    storage = tensor.untyped_storage()
    storage.resize_(int(storage.nbytes() * kept))


def calls(device):
    """Each function with each kind of tensor that it takes."""
    randn = partial(torch.randn, device=device)
    labels = partial(torch.zeros, 4, dtype=torch.int32, device=device)
    for function in (ext.softmax, ext.log_softmax):
        yield function, {"input": randn(4, 5), "mask": randn(5)}
        yield function, {"input": randn(4, 5), "mask": randn(4, 1) > 0, "dim": 0}
        yield function, {"input": randn(5, 4).mT, "scale": randn(4, 1), "dtype": torch.float16}
        yield function, {"input": randn(4, 5), "scale": torch.tensor(2.0)}
    yield ext.cross_entropy, {"input": randn(4, 5), "target": labels(), "weight": randn(5)}
    yield ext.cross_entropy, {"input": randn(4, 5), "target": randn(4, 5), "dtype": torch.float16}
    yield ext.softmax_output, {"data": randn(4, 5, 2), "label": labels()}
    yield ext.softmax_output, {"data": randn(4, 5), "label": randn(4, 5)}


@each_size
def test_every_argument_is_checked(device, kept):
    for function, arguments in calls(device):
        for name, tensor in arguments.items():
            if torch.is_tensor(tensor):
                freed = tensor.clone()
                shrink(freed, kept)
                with pytest.raises(RuntimeError, match=f"storage of {name} was freed"):
                    function(**arguments | {name: freed})


@each_size
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_saved_tensor_is_checked(device, dtype, kept):
    for function, arguments in calls(device):
        first, input = next(iter(arguments.items()))
        input, saved = input.to(dtype).requires_grad_(), []

        def pack(tensor, saved=saved):
            saved.append(tensor.detach().clone())
            return saved[-1]

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = function(**arguments | {first: input})
        if "scale" in arguments:  # stock ops save tensors too, and answer for those themselves
            saved = saved[-1:]
        backward = partial(torch.autograd.grad, output, input, torch.ones_like(output), True)
        expected = backward()
        for tensor in saved:
            whole = tensor.clone()
            shrink(tensor, kept)
            try:  # a tensor that only a second derivative needs is not read
                torch.testing.assert_close(backward(), expected, rtol=0, atol=0)
            except RuntimeError as error:
                assert "was freed" in str(error)
            tensor.untyped_storage().resize_(whole.untyped_storage().nbytes())
            tensor.copy_(whole)


def test_the_override_refuses_it_too(device):
    input = torch.randn(4, 5, device=device)
    shrink(input, 0)
    with ext.override(), pytest.raises(RuntimeError, match="storage"):
        input.softmax(-1)


@pytest.mark.parametrize("name", ["input", "target"])
@pytest.mark.parametrize("inner", [lambda f: f, torch.func.grad], ids=["vmap", "vmap of grad"])
def test_a_freed_batch_is_refused_under_vmap(name, inner):
    arguments = {"input": torch.randn(4, 5), "target": torch.arange(4)}
    shrink(arguments[name], 0)
    with pytest.raises(RuntimeError, match=f"storage of {name} was freed"):
        torch.vmap(inner(ext.cross_entropy))(*arguments.values())
