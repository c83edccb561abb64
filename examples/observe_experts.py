"""Exports the experts of a small random gpt-oss from the calls that `generate` really makes."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GptOssConfig

from samebits.verify import InputObserver

config = GptOssConfig(
    hidden_size=64,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    num_local_experts=4,
    num_experts_per_tok=2,
    vocab_size=99,
)
# The default implementation loops in Python over the experts that were hit, which no export can follow.
model = AutoModelForCausalLM.from_config(config, experts_implementation="batched_mm").eval()
experts = model.model.layers[0].mlp.experts

observer = InputObserver()
with observer(experts):
    model.generate(torch.tensor([[5, 6, 7, 8, 9]]), min_new_tokens=4, max_new_tokens=4)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "experts.onnx")
    torch.onnx.export(
        experts, observer.infer_arguments(), path, dynamic_shapes=observer.infer_dynamic_shapes(), verbose=False
    )
    rows = observer.check_discrepancies(path)

print(*rows, sep="\n")
raise SystemExit(not all(row["SUCCESS"] for row in rows))
