"""Over generated graphs, the rewrite keeps values, writes, gradients, dtypes and strides."""

import pytest
import torch

from tests.integrations.graphs import assert_same, autograd_refuses, check, rewrite_all
from tests.integrations.programs import generate


def rewrite_and_trace(module, inputs):
    return torch._dynamo.lookup_backend("aot_eager")(rewrite_all(module), inputs)


@pytest.mark.parametrize("part", range(8))
def test_rewritten_graphs_mean_the_same(part, request):
    first, cases = map(request.config.getoption, ["generated_seed", "generated_cases"])
    # A graph costs far more to trace than a kernel case costs to run.
    for seed in range(first + part, first + cases // 3, 8):
        print(f"seed {seed}")
        program = generate(seed)
        function, inputs = program.function(), list(program.inputs.values())
        if autograd_refuses(function, inputs):
            continue
        rewritten = check(function, *inputs, eps=program.eps, dynamic=seed % 10 == 0)
        assert not {"_softmax", "_log_softmax"} & set(rewritten.ops)
        if seed % 5 == 1:  # Functionalization and the autograd trace must accept the graph too.
            compiled = torch.compile(function, backend=rewrite_and_trace)
            assert_same(compiled, function, inputs, program.eps)
