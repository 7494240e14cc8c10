"""Compile an unedited GPT-2 onto the fused ops, and see what the backend rewrote."""

import logging

import torch
from transformers import GPT2Config, GPT2LMHeadModel

logger = logging.getLogger("torch_softmax_ext")
logger.addHandler(logging.StreamHandler())
logger.setLevel(logging.DEBUG)

# Random weights keep this quick. `from_pretrained(name, attn_implementation="eager")` works alike.
config = GPT2Config(n_layer=1, n_head=2, n_embd=32, attn_implementation="eager")
model = GPT2LMHeadModel(config).eval()
model.loss_type = "ForCausalLM"
tokens = torch.randint(config.vocab_size, (2, 16))

compiled = torch.compile(model, backend="softmax_ext")

with torch.no_grad():
    print(f"stock loss:    {model(tokens, labels=tokens).loss:.4f}")
    print(f"compiled loss: {compiled(tokens, labels=tokens).loss:.4f}")
