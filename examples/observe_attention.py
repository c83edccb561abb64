"""Exports one Llama attention block, with its cache, from the calls that `generate` really makes."""

import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from samebits.verify import InputObserver

config = LlamaConfig(
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=99,
)
config._attn_implementation = "eager"  # sdpa decides in Python whether to mask, and an export would fix that choice
model = LlamaForCausalLM(config).eval()
attention = model.model.layers[1].self_attn

observer = InputObserver()
with observer(attention):
    model.generate(torch.tensor([[5, 6, 7, 8, 9]]), min_new_tokens=4, max_new_tokens=4)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "attention.onnx")
    arguments, shapes = observer.infer_arguments(), observer.infer_dynamic_shapes()
    torch.onnx.export(attention, (), path, kwargs=arguments, dynamic_shapes=shapes, verbose=False)
    rows = observer.check_discrepancies(path)

print(*rows, sep="\n")
raise SystemExit(not all(row["SUCCESS"] for row in rows))
