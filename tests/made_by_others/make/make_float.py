"""The tiny Llama that every other variant starts from."""

from pathlib import Path

import torch
from common import matrices, write_fixture
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    num_hidden_layers=1,
    hidden_size=128,
    intermediate_size=256,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=64,
    max_position_embeddings=256,
    tie_word_embeddings=False,
)
model = LlamaForCausalLM(config).requires_grad_(False)
for weight in model.parameters():
    if weight.ndim == 1:
        weight.uniform_(0.5, 1.5)
    else:
        weight.normal_(0, 0.05).mul_(2 ** torch.empty(len(weight), 1).uniform_(-1.5, 1.5))
model.half().save_pretrained("float")
write_fixture(Path("float"), matrices(model))
