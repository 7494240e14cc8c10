"""`torch.ops` takes a DTensor at once, whatever was imported first."""

import pytest

from tests.support import run_python

SCRIPT = """
import {imports}
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from tests import reference

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
logits = torch.randn(3, 4)
input = DTensor.from_local(logits, dist.init_device_mesh("cpu", (1,)), [Shard(1)])
output = torch.ops.softmax_ext.softmax(input)
reference.softmax(logits).check(output.to_local())
print(output.placements)
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "imports",
    [
        "torch.distributed.tensor, torch_softmax_ext",
        "torch_softmax_ext, torch.distributed.tensor",
        pytest.param("torch_softmax_ext, torch._inductor.compile_fx", marks=pytest.mark.slow),
        pytest.param("torch_softmax_ext, torch.distributed.fsdp", marks=pytest.mark.slow),
        pytest.param("torch_softmax_ext._distributed, torch", marks=pytest.mark.slow),
    ],
)
def test_an_op_may_be_the_first_call(imports):
    output = run_python("-c", SCRIPT.format(imports=imports), GLOO_SOCKET_IFNAME="lo")
    assert "(Shard(dim=1),)" in output
