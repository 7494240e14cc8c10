"""Normalise a pretrained model's attention scores and logits through each interface.

Each result is checked against float64 and timed beside torch, on the GPU if there is one.
It needs `pip install transformers`, and downloads distilgpt2 (350 MB).
"""

import inspect
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torch_softmax_ext as ext
from torch_softmax_ext._timing import Candidate, median_ratio, time_interleaved

MODEL = "distilbert/distilgpt2"
TOKENS = 512
HEAD_SIZE = 64
SCALE = HEAD_SIZE**-0.5

type Function = Callable[[Tensor], Tensor]


@torch.no_grad()
def run_model(text: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """The attention scores, as (layers, heads, queries, keys), and the logits of each token."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    projections = []
    for block in model.transformer.h:
        block.attn.c_attn.register_forward_hook(lambda _, __, qkv: projections.append(qkv))
    tokens = tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="pt").to(device)
    logits = model(**tokens).logits[0]
    queries, keys, _ = (
        torch.cat(projections).unflatten(2, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
    )
    return queries @ keys.mT, logits


def compare(title: str, input: Tensor, logits_of: Function, **options: object) -> None:
    """`logits_of` does with stock ops what the options ask of ours."""
    ours = {
        "torch.ops": partial(torch.ops.softmax_ext.softmax, dim=-1, **options),
        "module": ext.Softmax(-1, **options),
        "torch.compile": torch.compile(lambda x: ext.softmax(x, -1, **options), dynamic=False),
    }
    calls = ours | {"torch": lambda x: logits_of(x).softmax(-1)}

    # The bound of docs/accuracy.md, which lets subnormal results be zero.
    exact, info = logits_of(input.double()), torch.finfo(input.dtype)
    expected, gaps = exact.softmax(-1), (exact.amax(-1, keepdim=True) - exact).nan_to_num()
    allowed = (32 + gaps) * info.eps * expected + info.tiny
    errors = {
        name: ((call(input) - expected).abs() / allowed).max() for name, call in calls.items()
    }
    assert all(errors[name] <= 1 for name in ours), errors

    candidates = {name: Candidate(partial(call, input)) for name, call in calls.items()}
    times = time_interleaved(candidates, 1.0, input.device)
    print(f"\n{title} {tuple(input.shape)} on {input.device}")
    print(f"{'':14}{'µs':>10}{'speed-up':>10}{'error / bound':>15}")
    for name, rounds in times.items():
        microseconds, speedup = (
            statistics.median(rounds) * 1e6,
            median_ratio(times["torch"], rounds),
        )
        print(f"{name:14}{microseconds:10.0f}{speedup:9.1f}x{errors[name]:15.2f}")


def report(scores: Tensor, logits: Tensor) -> None:
    future = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)

    def causal(x: Tensor) -> Tensor:
        return (x * SCALE).masked_fill(future, -torch.inf)

    compare("Attention scores", scores, causal, scale=SCALE, is_causal=True)
    compare("Logits", logits, lambda x: x)


if __name__ == "__main__":
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    report(*run_model(inspect.getdoc(torch.nn.CrossEntropyLoss), device))
