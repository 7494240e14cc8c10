"""Export attention that uses the fused softmax, and run it in ONNX Runtime."""

import onnxruntime
import torch

import torch_softmax_ext as ext


class Attention(torch.nn.Module):
    def forward(self, x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        return ext.softmax(x @ x.mT, scale=0.25, mask=keep, is_causal=True) @ x


model = Attention().eval()
x = torch.randn(2, 8, 16)
keep = torch.arange(8) < torch.tensor([8, 5]).view(2, 1, 1)  # the second sequence is padded

program = torch.onnx.export(model, (x, keep), verbose=False)
assert program is not None
print("nodes:", *(node.op_type for node in program.model.graph))

session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
(output,) = session.run(None, {"x": x.numpy(), "keep": keep.numpy()})
torch.testing.assert_close(torch.from_numpy(output), model(x, keep))
print("ONNX Runtime agrees with eager")
