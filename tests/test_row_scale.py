"""A tensor `scale` with one value a row, which the kernels apply as they load."""

from functools import partial

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import AotEagerAndRecordGraphs

import torch_softmax_ext as ext
from tests import reference
from tests.support import (
    INF,
    NAN,
    assert_identical,
    each_dtype,
    restrided,
    value_and_gradient,
    verify_softmax,
)

ops = torch.ops.softmax_ext


def unfused(function, input, **options):
    return reference.unfused(input.double(), log=function is ext.log_softmax, **options)


@each_dtype
@pytest.mark.parametrize(
    ("shape", "dim", "scales"),
    [
        ((19, 5), 1, (19, 1)),
        ((3, 131), 1, (3, 1)),
        ((2, 70_001), 1, (2, 1)),
        ((2, 3, 5, 64), 3, (3, 1, 1)),
        ((2, 3, 5, 33), 3, (2, 1, 5, 1)),
        ((2, 37, 19), 1, (2, 1, 1)),
        ((2, 37, 19), 1, (19,)),
        ((2, 9, 5, 8), 1, (2, 1, 5, 1)),
        ((2, 9, 5, 8), (1, 3), (5, 1)),
        ((4, 5, 6), (1, 2), (4, 1, 1)),
        ((7, 1), 1, (7, 1)),
    ],
    ids=str,
)
def test_each_row_has_its_own_scale(function, device, dtype, shape, dim, scales):
    input = torch.randn(shape, dtype=dtype, device=device) * 4
    verify_softmax(function, input, dim, scale=torch.randn(scales, device=device))


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.preserve_format], ids=str)
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 0, 2)], ids=str)
def test_the_input_and_the_scale_may_have_any_strides(function, device, dim, memory_format, order):
    input = restrided(torch.randn(2, 3, 6, 20, device=device), order)
    scale = restrided(torch.randn_like(input.narrow(dim, 0, 1)), step=2, offset=1)
    verify_softmax(function, input, dim, scale=scale, memory_format=memory_format)


@pytest.mark.parametrize("dim", [-1, -2, (-2, -1)], ids=str)
@pytest.mark.parametrize("kind", [torch.bool, torch.float32], ids=str)
def test_it_comes_before_the_masks(function, device, dim, kind):
    input = torch.randn(3, 6, 9, dtype=torch.bfloat16, device=device)
    mask = torch.randn(6, 9, device=device)
    mask[2] = -INF
    scale = torch.tensor([-0.7, 0, 3], device=device).view(3, 1, 1)
    mask = mask > 0 if kind == torch.bool else mask
    verify_softmax(function, input, dim, scale=scale, mask=mask, is_causal=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("kind", [torch.int64, torch.bfloat16, torch.float64], ids=str)
def test_it_is_applied_after_dtype_in_the_compute_type(function, device, dtype, kind):
    scale = (torch.randn(4, 1, dtype=torch.float64, device=device) * 3).to(kind)
    verify_softmax(function, torch.randn(4, 40, device=device), -1, dtype, scale=scale)


@pytest.mark.parametrize("poison", [NAN, INF])
def test_a_scale_that_is_not_finite_spoils_only_its_row(function, device, poison):
    scale = torch.tensor([[0.5], [poison], [2]], device=device)
    output, _ = verify_softmax(function, torch.rand(3, 40, device=device) + 1, scale=scale)
    assert output.isnan().any(1).tolist() == [False, True, False]


def test_empty_inputs_keep_their_shape(function, device):
    for rows, length in [(0, 3), (3, 0)]:
        call = partial(function, scale=torch.ones(rows, 1, device=device))
        results = value_and_gradient(call, torch.empty(rows, length, device=device))
        assert [result.shape for result in results] == [(rows, length)] * 2


def test_only_the_rounded_output_and_the_scale_are_saved(function, device):
    input = torch.randn(4, 9, dtype=torch.bfloat16, device=device, requires_grad=True)
    scale, saved = torch.rand(4, 1, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = function(input, scale=scale)
    assert [tensor.data_ptr() for tensor in saved] == [output.data_ptr(), scale.data_ptr()]


def test_a_float_mask_gets_its_gradient_without_the_scale(function, device):
    input, mask, scale = (
        torch.randn(shape, dtype=torch.float64, device=device) for shape in [(3, 5), 5, (3, 1)]
    )
    leaves, grad = (input.requires_grad_(), mask.requires_grad_()), torch.randn_like(input)
    torch.testing.assert_close(
        torch.autograd.grad(function(input, scale=scale, mask=mask), leaves, grad),
        torch.autograd.grad(unfused(function, input, scale=scale, mask=mask), leaves, grad),
    )


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap_batches_the_input_or_the_scale(function, in_dims):
    input, scale = torch.randn(3, 3, 5, dtype=torch.float64), torch.randn(3, 3, 1)
    arguments = [x if dim == 0 else x[0] for x, dim in zip((input, scale), in_dims, strict=True)]
    actual, expected = (
        torch.vmap(lambda x, s, f=f: f(x, scale=s), in_dims)(*arguments)
        for f in (function, partial(unfused, function))
    )
    torch.testing.assert_close(actual, expected)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_it_stays_fused_when_compiled_for_all_shapes(function):
    torch.compiler.reset()
    backend = AotEagerAndRecordGraphs()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 4), (5, 7, 70)]:
        input, scale = torch.randn(shape, dtype=torch.bfloat16), torch.randn(shape[0], 1, 1)
        assert_identical(
            *(value_and_gradient(partial(f, scale=scale), input) for f in (compiled, function))
        )
    for graph, op in (backend.fw_graphs, "forward"), (backend.bw_graphs, "backward"):
        calls = [node.target for node in graph[-1].graph.nodes if node.op == "call_function"]
        assert getattr(ops, f"_softmax_{op}").default in calls
        assert set(calls) <= {getattr(ops, f"_softmax_{op}").default, torch.ops.aten.detach.default}


@pytest.mark.large
def test_inductor_gives_the_eager_results(device):
    torch.compiler.reset()
    input = torch.randn(2, 3, 40, dtype=torch.bfloat16, device=device)
    call = partial(ext.softmax, scale=torch.randn(3, 1, dtype=torch.bfloat16, device=device))
    compiled = torch.compile(call, fullgraph=True)
    assert_identical(value_and_gradient(compiled, input), value_and_gradient(call, input))


def test_compiled_autograd_tells_a_scale_from_a_mask():
    torch.compiler.reset()
    input, scale = torch.randn(4, 5), torch.randn(4, 1)
    options = [{"scale": scale}, {"mask": scale > 0}, {"scale": scale * 2}]
    calls = [partial(ext.softmax, safe=True, **each) for each in options]
    expected = [value_and_gradient(call, input) for call in calls]
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        assert_identical([value_and_gradient(call, input) for call in calls], expected)


def test_a_program_exported_with_a_constant_scale_can_learn_it():
    class Scaled(torch.nn.Module):
        def forward(self, input, scale):
            return ext.softmax(input, scale=scale)

    input, scale = torch.randn(4, 5, dtype=torch.float64), torch.randn(4, 1, dtype=torch.float64)
    program = torch.export.export(Scaled(), (input, scale)).run_decompositions()
    assert ops._softmax_forward.default in {node.target for node in program.graph.nodes}
    torch.testing.assert_close(
        value_and_gradient(lambda s: program.module()(input, s), scale),
        value_and_gradient(lambda s: unfused(ext.softmax, input, scale=s), scale),
    )


def test_a_jagged_tensor_takes_it_too():
    parts, scale = [torch.randn(2, 3, 5), torch.randn(4, 3, 5)], torch.randn(3, 1)
    output = ext.softmax(torch.nested.nested_tensor(parts, layout=torch.jagged), scale=scale)
    expected = [unfused(ext.softmax, part, scale=scale).float() for part in parts]
    torch.testing.assert_close(list(output.unbind()), expected)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"row_scale": torch.ones(5)}, ValueError),
        ({"row_scale": torch.ones(3, 1)}, ValueError),
        ({"row_scale": torch.ones(4, 1, device="meta")}, ValueError),
        ({"row_scale": torch.ones(4, 1, dtype=torch.float16)}, TypeError),
        ({"row_scale": torch.ones(4, 1), "scale": 2.0}, ValueError),
    ],
    ids=["varies in a row", "shape", "device", "dtype", "two scales"],
)
def test_the_internal_ops_refuse_a_bad_row_scale(options, error):
    input = torch.randn(4, 5)
    with pytest.raises(error, match="row_scale"):
        ops._softmax_forward(input, [1], torch.float32, False, None, **options)
    with pytest.raises(error, match="row_scale"):
        ops._softmax_backward(input, input, [1], torch.float32, False, **options)
