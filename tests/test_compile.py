"""`opcheck`, `torch.compile`, compiled autograd and `torch.export`."""

import io

import numpy as np
import pytest
import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.fx.experimental.proxy_tensor import make_fx

import torch_softmax_ext as ext
from tests.support import assert_identical, class_targets, restrided, value_and_gradient

ops = torch.ops.softmax_ext


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def permuted_leaf():
    return restrided(torch.randn(2, 3, 4), (2, 0, 1)).requires_grad_()


OPCHECK_SAMPLES = {
    "rows": lambda: (ops.softmax, (leaf(3, 5), [-1]), {}),
    "scalar": lambda: (ops.log_softmax, (leaf(), [0]), {}),
    "empty": lambda: (ops.softmax, (leaf(0, 5), [1]), {}),
    "widened": lambda: (ops.log_softmax, (leaf(3, 5, dtype=torch.float16), [0], torch.float32), {}),
    "permuted": lambda: (ops.softmax, (permuted_leaf(), [0, 2]), {}),
    "preserved": lambda: (
        ops.softmax,
        (permuted_leaf(), [1]),
        {"memory_format": torch.preserve_format},
    ),
    "float mask": lambda: (ops.softmax, (leaf(2, 3, 4), [-1]), {"scale": 0.5, "mask": leaf(3, 1)}),
    "causal": lambda: (
        ops.softmax,
        (permuted_leaf(), [1]),
        {"mask": torch.randn(4) > 0, "is_causal": True},
    ),
    "row scale": lambda: (
        ops._softmax_forward,
        (permuted_leaf(), [1], torch.float32, True, torch.preserve_format),
        {"row_scale": torch.randn(2, 1, 4)},
    ),
    "backward": lambda: (
        ops._softmax_backward,
        (torch.randn(2, 3, 4), permuted_leaf().detach(), [1], torch.bfloat16, False),
        {},
    ),
    "loss": lambda: (ops.cross_entropy, (leaf(3, 5), torch.tensor([0, -100, 4])), {}),
    "loss, unreduced": lambda: (
        ops.cross_entropy,
        (permuted_leaf(), torch.randint(3, (2, 4)), torch.rand(3)),
        {"reduction": "none", "label_smoothing": 0.1, "dtype": torch.float64},
    ),
    "loss, probabilities": lambda: (ops.cross_entropy, (leaf(5), torch.rand(5)), {}),
    "loss, internal": lambda: (
        ops._cross_entropy_forward,
        (permuted_leaf(), torch.randint(3, (2, 4)), None, -100, 0, 0.0, torch.float32),
        {},
    ),
}


@pytest.mark.parametrize("sample", OPCHECK_SAMPLES)
def test_opcheck_passes(sample):
    op, arguments, options = OPCHECK_SAMPLES[sample]()
    assert set(torch.library.opcheck(op.default, arguments, options).values()) == {"SUCCESS"}


class EveryFeature(torch.nn.Module):
    """Takes logits of (batch, queries, keys), a mask of (keys,) and targets of (batch, keys)."""

    def __init__(self):
        super().__init__()
        self.softmax = ext.Softmax(1)
        self.log_softmax = ext.LogSoftmax((0, 2))
        self.loss = ext.CrossEntropyLoss(label_smoothing=0.1, reduction="none")
        self.temperature = torch.nn.Parameter(torch.tensor(0.7))

    def forward(self, input, mask, target):
        results = [
            ext.softmax(input),
            ext.softmax(input, scale=0.3, mask=mask > 0, is_causal=True),
            ext.log_softmax(input, scale=self.temperature, mask=mask),
            ext.softmax(input.mT, 1, memory_format=torch.preserve_format).mT,
            ext.softmax(input.mT).view(-1),  # needs the traced strides to be the real ones
            ops.log_softmax(input, 0, torch.float64).float(),
            ext.cross_entropy(input, target),
            ext.cross_entropy(input, mask.abs().expand_as(input), reduction="sum") / input.numel(),
            self.softmax(input),
            self.log_softmax(input),
            self.loss(input, target),
        ]
        return torch.cat([result.flatten() for result in results])


def example(*shape, device="cpu"):
    input = torch.randn(shape, device=device)
    return input, torch.randn(shape[-1], device=device), class_targets(input)


def assert_same_training_step(model, expected_model, input, *rest):
    torch.testing.assert_close(
        *(value_and_gradient(lambda x, m=m: m(x, *rest), input) for m in (model, expected_model))
    )


@torch._dynamo.config.patch(error_on_recompile=True)
def test_every_feature_compiles_once_for_all_shapes():
    model, backend = EveryFeature(), AotEagerAndRecordGraphs()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(2, 3, 4), (5, 7, 3), (3, 3, 3), (2, 9, 1030)]:
        assert_same_training_step(compiled, model, *example(*shape))
    assert "softmax_ext" in backend.fw_graphs[-1].code


@pytest.mark.large
def test_every_feature_compiles_with_inductor(device, monkeypatch):
    monkeypatch.setenv("CI", "true")  # Inductor is stricter about custom ops then
    model = EveryFeature().to(device)
    compiled = torch.compile(model, fullgraph=True)
    assert_same_training_step(compiled, model, *example(2, 3, 4, device=device))


def test_a_scale_taken_from_a_dynamic_shape_follows_it():
    def attention(scores):
        return ext.softmax(scores, scale=scores.shape[-1] ** -0.5)

    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for keys in (4, 9, 25):
        assert_same_training_step(compiled, attention, torch.randn(3, keys))


def test_a_changed_scale_is_not_served_by_stale_code():
    compiled = torch.compile(ext.softmax, backend="aot_eager", fullgraph=True)
    input = torch.randn(3, 5)
    for scale in (0.5, 2.0, -3.0):
        torch.testing.assert_close(compiled(input, scale=scale), ext.softmax(input, scale=scale))


def test_autocast_survives_compilation():
    def step(input, target):
        with torch.autocast("cpu"):
            return ext.softmax(input), ext.cross_entropy(input, target)

    arguments = torch.randn(3, 5, dtype=torch.bfloat16), torch.tensor([0, 1, 2])
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(*arguments), step(*arguments))


def test_per_sample_gradients_compile():
    gradients = torch.func.vmap(
        torch.func.grad(lambda x, target: ext.cross_entropy(ext.softmax(x), target))
    )
    arguments = torch.randn(3, 5), torch.tensor([0, 1, 2])
    compiled = torch.compile(gradients, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), gradients(*arguments))


def compiling_autograd():
    return compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True))


def test_compiled_autograd_gives_the_eager_gradients():
    def model(input, mask, target):
        probabilities = ext.softmax(input, scale=0.3, mask=mask > 0, is_causal=True)
        return ext.cross_entropy(ext.log_softmax(probabilities, (0, 2), mask=input), target)

    for shape in [(2, 3, 4), (3, 5, 6)]:  # the second is traced with dynamic shapes
        input, *rest = example(*shape)
        expected = value_and_gradient(lambda x, rest=rest: model(x, *rest), input)
        with compiling_autograd():
            actual = value_and_gradient(lambda x, rest=rest: model(x, *rest), input)
        torch.testing.assert_close(actual, expected)


def test_compiled_autograd_tells_apart_calls_that_differ_in_one_option():
    input, target = torch.randn(4, 4), torch.arange(4)
    calls = [
        ext.softmax,
        ext.log_softmax,
        lambda x: ext.softmax(x, 0),
        lambda x: ext.softmax(x, scale=2.0),
        lambda x: ext.softmax(x, scale=3.0),
        lambda x: ext.cross_entropy(x, target),
        lambda x: ext.cross_entropy(x, target, reduction="sum"),
        lambda x: ext.cross_entropy(x, target, ignore_index=1),
        lambda x: ext.cross_entropy(x, target, label_smoothing=0.5),
    ]
    expected = [value_and_gradient(call, input) for call in calls]
    with compiling_autograd():
        torch.testing.assert_close([value_and_gradient(call, input) for call in calls], expected)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_the_ops_and_takes_other_shapes(strict):
    model, dynamic = EveryFeature(), torch.export.Dim.DYNAMIC
    shapes = [[dynamic] * 3, [dynamic], [dynamic] * 2]
    program = torch.export.export(model, example(2, 3, 4), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    targets = {node.target for node in loaded.graph.nodes}
    assert {ops.softmax.default, ops.log_softmax.default, ops.cross_entropy.default} <= targets
    for version in (loaded, loaded.run_decompositions()):
        assert_same_training_step(version.module(), model, *example(5, 2, 70))


def test_fx_traces_the_functions_and_modules():
    model = torch.nn.Sequential(ext.Softmax(0), ext.LogSoftmax(scale=0.5))
    input = torch.randn(3, 5)
    assert_identical(torch.fx.symbolic_trace(model)(input), model(input))
    masked = torch.fx.symbolic_trace(lambda x, mask: ext.softmax(x, mask=mask))
    assert_identical(masked(input, input > 0), ext.softmax(input, mask=input > 0))


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize(("size_average", "reduce"), [(False, None), (None, True), (True, False)])
def test_the_deprecated_reductions_compile_without_a_graph_break(size_average, reduce):
    def loss(function, x, target):
        return function(x, target, None, size_average, -100, reduce)

    x, target = torch.randn(3, 9), torch.arange(3)
    actual = torch.compile(loss, fullgraph=True, backend="eager")(ext.cross_entropy, x, target)
    expected = loss(torch.nn.functional.cross_entropy, x.double(), target)
    torch.testing.assert_close(actual, expected.float())


def test_a_numpy_scale_compiles_without_a_graph_break():
    module, x = ext.Softmax(scale=1 / np.sqrt(64)), torch.randn(3, 9)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), ext.softmax(x, scale=0.125))


def test_symbolic_sizes_inside_a_transform_can_be_traced():
    gradient = torch.func.grad(lambda x: ext.softmax(x)[..., 0].sum())
    graph = make_fx(gradient, tracing_mode="symbolic")(torch.randn(3, 9))
    x = torch.randn(4, 7)
    torch.testing.assert_close(graph(x), gradient(x))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_transposed_logits_may_have_a_size_that_depends_on_data():
    def loss(input):
        return ext.cross_entropy(input[keep].mT, target[keep])

    keep, target = torch.tensor([True, False, True, True]), torch.randint(5, (4, 3))
    input = torch.randn(4, 3, 5)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(input), loss(input))


def test_a_program_exported_with_a_constant_scale_can_learn_it():
    class Attention(torch.nn.Module):
        def forward(self, x, scale, keep):
            return ext.log_softmax(x, scale=scale, mask=keep)

    x, keep = torch.tensor([[17, 0, -torch.inf]] * 4), torch.tensor([True, True, False])
    scale = torch.ones(4, 1)
    program = torch.export.export(Attention(), (x, scale, keep)).run_decompositions().module()
    output = program(x, scale.requires_grad_(), keep)
    (gradient,) = torch.autograd.grad(output[:, 1].sum(), scale)
    assert output[0, 0].item() == pytest.approx(-4.14e-8, rel=1e-3)
    torch.testing.assert_close(gradient, torch.full((4, 1), -17.0))
