"""Unedited transformers models give stock's results under both switches.

Small models with random weights run their rewritten graphs eagerly, which is quick. The pretrained
ones, marked `download`, go through Inductor.
"""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import torch_softmax_ext as ext
from tests.integrations.graphs import ops_run_by, rewrite_all

transformers = pytest.importorskip("transformers")

CAUSAL = transformers.AutoModelForCausalLM
TEXT = transformers.AutoModelForSequenceClassification
IMAGE = transformers.AutoModelForImageClassification

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
SMALL_TEXT = SMALL | {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0}
RANDOM = {
    "gpt2": (CAUSAL, SMALL_TEXT),
    "bert": (TEXT, SMALL_TEXT | {"intermediate_size": 32}),
    "vit": (IMAGE, SMALL | {"intermediate_size": 32, "image_size": 32, "patch_size": 8}),
    "mixtral": (CAUSAL, SMALL_TEXT | {"intermediate_size": 32, "num_key_value_heads": 2}),
}
PRETRAINED = {
    "openai-community/gpt2": CAUSAL,
    "sentence-transformers/all-MiniLM-L6-v2": TEXT,
    "google/vit-base-patch16-224": IMAGE,
}


def rewrite_only(module, _):
    return rewrite_all(module)


MODELS = [
    *(pytest.param(name, rewrite_only, id=name) for name in RANDOM),
    pytest.param("mixtral", "softmax_ext", id="mixtral-inductor", marks=pytest.mark.slow),
    *(pytest.param(n, "softmax_ext", id=n, marks=pytest.mark.download) for n in PRETRAINED),
]


def load(name):
    """The model, without dropout, and a padded batch with labels."""
    torch._dynamo.reset()
    if name in PRETRAINED:
        kind = PRETRAINED[name]
        model = kind.from_pretrained(name, attn_implementation="eager")
    else:
        kind, sizes = RANDOM[name]
        # Weights as small as the default would make every attention row nearly uniform.
        config = transformers.AutoConfig.for_model(name, initializer_range=0.2, **sizes)
        model = kind.from_config(config, attn_implementation="eager")
    batch = {"labels": torch.tensor([0, 1])}
    if kind is IMAGE:
        # Smooth, as photographs are. On noise, a pretrained ViT magnifies any change of rounding.
        coarse = torch.rand(2, 3, 7, 7) * 2 - 1
        batch["pixel_values"] = F.interpolate(coarse, model.config.image_size, mode="bilinear")
    else:
        batch["input_ids"] = torch.randint(model.config.vocab_size, (2, 12))
        # Padding on the left leaves a causal model rows that are wholly masked.
        batch["attention_mask"] = (torch.arange(12) >= torch.tensor([[0], [4]])).long()
    if kind is CAUSAL:
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        batch["use_cache"] = False
    return model.eval(), batch


def switch_on(model, switch, compiler):
    """Returns the context in which to run `model`."""
    if switch == "override":
        return ext.override()
    model.forward = torch.compile(model.forward, backend=compiler)
    return nullcontext()


def train(model, batch):
    # At the higher rate a pretrained ViT ends near a loss of 0, where relative errors grow.
    rate = 1e-4 if "vit-base" in model.name_or_path else 1e-3
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    losses = []
    for _ in range(20):
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


both_switches = pytest.mark.parametrize("switch", ["override", "backend"])


@both_switches
@pytest.mark.parametrize(("name", "compiler"), MODELS)
@torch.no_grad()
def test_outputs_match_stock(name, compiler, switch):
    model, batch = load(name)
    expected = model(**batch)
    with switch_on(model, switch, compiler):
        actual = model(**batch)
        assert any(op.startswith("softmax_ext::") for op in ops_run_by(lambda: model(**batch)))
    size = expected.logits.abs().max().item()
    torch.testing.assert_close(actual.logits, expected.logits, rtol=0, atol=2e-5 * size)
    torch.testing.assert_close(actual.loss, expected.loss, rtol=2e-5, atol=0)


@both_switches
@pytest.mark.parametrize(("name", "compiler"), MODELS)
def test_twenty_training_steps_follow_stock(name, compiler, switch):
    model, batch = load(name)
    stock = copy.deepcopy(model)
    expected = train(stock, batch)
    with switch_on(model, switch, compiler):
        assert train(model, batch) == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < expected[0]


@pytest.mark.download
@both_switches
def test_greedy_gpt2_text_is_the_same(switch):
    name = "openai-community/gpt2"
    model, _ = load(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["The softmax function turns a list of scores into", "Once upon a time"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")

    def generate():
        return tokenizer.batch_decode(model.generate(**batch, max_new_tokens=30, do_sample=False))

    expected = generate()
    with switch_on(model, switch, "softmax_ext"):
        assert generate() == expected
