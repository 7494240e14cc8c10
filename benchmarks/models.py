"""Times unedited transformers models under both switches, beside stock eager and stock Inductor.

A training step is the forward and the backward pass, without dropout, so that all four can be
checked against one another. GPT-2, MiniLM and ViT are downloaded; the Mixtral has random weights.

"softmax" is the profiler's time in the ops and kernels of softmax and the loss. In eager mode that
leaves out the scale and the mask. An Inductor kernel includes whatever else was fused into it, and
fused attention is not counted at all.
"""

import argparse
import json
import re
import shlex
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import torch_softmax_ext as ext
from benchmarks import report
from benchmarks.__main__ import keep_heap_warm
from torch_softmax_ext._timing import Candidate, median_ratio, time_interleaved

Workload = tuple[nn.Module, dict[str, Any]]

# Each switch, and the stock candidate that it replaces.
SWITCHES = {"override": "eager", "backend": "inductor"}
SOFTMAX_EVENT = re.compile(r"^(aten::|softmax_ext::|.*_fused_).*(softmax|nll_loss|cross_entropy)")
# The check is there to catch a candidate that computes something else.
TOLERANCE = 1e-3
# Less time than this is mostly the profiler's own, and gets no ratio.
NEGLIGIBLE_SECONDS = 1e-3


def padded_batch(vocabulary: int, batch: int, length: int) -> dict[str, Tensor]:
    lengths = torch.linspace(length, length // 2, batch).unsqueeze(1)
    return {
        "input_ids": torch.randint(vocabulary, (batch, length)),
        "attention_mask": (torch.arange(length) < lengths).long(),
    }


def language_model(model: Any, batch: int, length: int) -> Workload:
    model.loss_type = "ForCausalLM"  # which transformers otherwise picks with a graph break
    inputs = padded_batch(model.config.vocab_size, batch, length)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return model, {**inputs, "labels": labels, "use_cache": False}


def gpt2() -> Workload:
    load = transformers.AutoModelForCausalLM.from_pretrained
    return language_model(load("openai-community/gpt2", attn_implementation="eager"), 2, 96)


def minilm(attention: str = "eager") -> Workload:
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load("sentence-transformers/all-MiniLM-L6-v2", attn_implementation=attention)
    return model, {**padded_batch(model.config.vocab_size, 2, 384), "labels": torch.tensor([0, 1])}


def vit() -> Workload:
    load = transformers.AutoModelForImageClassification.from_pretrained
    model = load("google/vit-base-patch16-224", attn_implementation="eager")
    return model, {"pixel_values": torch.randn(1, 3, 224, 224), "labels": torch.tensor([0])}


def mixtral() -> Workload:
    config = transformers.MixtralConfig(
        hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=8
    )
    config.num_key_value_heads = 2
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return language_model(model, 2, 384)


WORKLOADS: dict[str, tuple[Callable[[], Workload], Sequence[str]]] = {
    "GPT-2, 2 x 96 tokens": (gpt2, ("inference", "training")),
    "MiniLM-L6, 2 x 384 tokens": (minilm, ("inference", "training")),
    "MiniLM-L6 on fused attention, 2 x 384 tokens": (partial(minilm, "sdpa"), ("inference",)),
    "ViT-B/16, 1 image": (vit, ("inference", "training")),
    "Mixtral of 2 layers by 128, 2 x 384 tokens": (mixtral, ("inference", "training")),
}


def make_candidates(model: nn.Module, inputs: dict[str, Any], train: bool) -> dict[str, Candidate]:
    first_parameter = next(model.parameters())

    def step(forward: Callable[..., Any]) -> list[Tensor]:
        with torch.set_grad_enabled(train):
            output = forward(**inputs)
        if not train:
            return [output.loss, output.logits]
        model.zero_grad()
        output.loss.backward()
        assert first_parameter.grad is not None
        return [output.loss.detach(), first_parameter.grad]

    torch._dynamo.reset()
    options: dict[str, Any] = {"cpp.enable_kernel_profile": True}  # or the profiler cannot see them
    compiled = partial(torch.compile, model, options=options, dynamic=False)
    return {
        "eager": Candidate(partial(step, model)),
        "override": Candidate(partial(step, model), ext.override),
        "inductor": Candidate(partial(step, compiled(backend="inductor"))),
        "backend": Candidate(partial(step, compiled(backend="softmax_ext"))),
    }


def check(candidates: dict[str, Candidate]) -> None:
    """Compares each candidate with the first, which also compiles them."""
    expected = None
    for name, candidate in candidates.items():
        with candidate.context():
            results: Any = candidate.call()
        expected = expected or results
        for actual, wanted in zip(results, expected, strict=True):
            if not (actual - wanted).norm() <= TOLERANCE * wanted.norm():
                sys.exit(f"{name} disagrees with stock eager")


def softmax_seconds(candidate: Candidate) -> float:
    def outermost(events: Sequence[Any]) -> Iterator[Any]:
        for event in events:
            if SOFTMAX_EVENT.match(event.name):
                yield event
            else:
                yield from outermost(event.cpu_children)

    with candidate.context():
        candidate.call()  # so that the profiled step inherits its own heap, as in a loop
        with torch.profiler.profile() as profile:
            candidate.call()
    roots = [event for event in profile.events() or [] if event.cpu_parent is None]
    return sum(event.cpu_time_total for event in outermost(roots)) / 1e6


def measure(candidates: dict[str, Candidate], seconds: float, profiles: int) -> dict[str, Any]:
    check(candidates)
    whole = time_interleaved(candidates, seconds, torch.device("cpu"))
    rounds = [{name: softmax_seconds(c) for name, c in candidates.items()} for _ in range(profiles)]
    softmax = {name: [times[name] for times in rounds] for name in candidates}
    return {"whole model": summarize(whole), "softmax": summarize(softmax)}


def summarize(times: dict[str, list[float]]) -> dict[str, Any]:
    return {
        "rounds": times,
        "seconds": {name: statistics.median(rounds) for name, rounds in times.items()},
        "speedups": {
            switch: median_ratio(times[stock], times[switch])
            for switch, stock in SWITCHES.items()
            if min(times[stock]) > NEGLIGIBLE_SECONDS
        },
    }


def format_table(results: dict[str, Any], part: str) -> str:
    header = [f"{part}, ms"]
    for switch, stock in SWITCHES.items():
        header += [stock, switch, "speed-up"]
    rows = []
    for name, result in results.items():
        seconds, speedups = result[part]["seconds"], result[part]["speedups"]
        rows.append([name])
        for switch, stock in SWITCHES.items():
            rows[-1] += [f"{seconds[stock] * 1e3:.1f}", f"{seconds[switch] * 1e3:.1f}"]
            rows[-1] += [f"{speedups[switch]:.2f}x" if switch in speedups else ""]
    return report.markdown_table(header, rows)


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("--threads", type=int, default=2, help="CPU threads; by default 2")
    add("--seconds", type=float, default=5, help="least time to spend timing a case")
    add("--profiles", type=int, default=1, help="profiled steps of each candidate")
    add("--warm-heap", action="store_true", help="keep freed memory mapped (glibc only)")
    add("--match", default="", metavar="TEXT", help="only cases with this in their name")
    add("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args(argv)
    if arguments.warm_heap:
        keep_heap_warm()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    context = report.describe_machine(torch.device("cpu"))
    context["heap"] = "warm" if arguments.warm_heap else "cold"
    context["transformers"] = transformers.__version__
    context["command"] = shlex.join(["python", "-m", "benchmarks.models", *argv])

    results: dict[str, Any] = {}
    for workload, (load, modes) in WORKLOADS.items():
        for mode in modes:
            name = f"{workload}, {mode}"
            if arguments.match not in name:
                continue
            print(name, file=sys.stderr, flush=True)
            torch.manual_seed(0)
            model, inputs = load()
            candidates = make_candidates(model.eval(), inputs, train=mode == "training")
            results[name] = measure(candidates, arguments.seconds, arguments.profiles)
            if (
                arguments.json
            ):  # after every case, so that a run which is cut short keeps its results
                arguments.json.parent.mkdir(parents=True, exist_ok=True)
                arguments.json.write_text(
                    json.dumps({**context, "cases": results}, indent=1) + "\n"
                )
    if not results:
        sys.exit(f"--match {arguments.match!r} matches no case")
    title = ", ".join(f"{key}: {value}" for key, value in context.items())
    print(title, *(format_table(results, part) for part in ("whole model", "softmax")), sep="\n\n")


if __name__ == "__main__":
    main(sys.argv[1:])
