"""Exports stock SmolLM2-135M with `torch.onnx.export`, and runs that file on every device present."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits.convert import from_onnx
from samebits.sparse_ops.devices import devices_present
from samebits.verify import get_hash

NAME = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The same model, given the same words, should give the same bits on"
EXPECTED = "6292e19d05155e377f1b9b1d69b14352c223d8ab5979170a47476c41a0ffb1a7"


def export(path: Path) -> tuple[torch.nn.Module, torch.Tensor]:
    stock = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False).eval()
    ids = AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").input_ids
    # The exporter's optimiser would work out constants, such as the rotary table, with this machine's own cosine.
    torch.onnx.export(stock, (ids,), path, opset_version=20, optimize=False, verbose=False)
    return stock, ids


def check(model: torch.nn.Module, ids: torch.Tensor) -> bool:
    found = set()
    for device in devices_present():
        output = get_hash(model.to(device)(ids.to(device)))
        print(f"{device}\n  model     {get_hash(model)}\n  input     {get_hash(ids)}")
        print(f"  output    {output}\n  expected  {EXPECTED}")
        found.add(output)
    return found == {EXPECTED}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        ids = export(path)[1]
        same = check(from_onnx(path), ids)
    print("OK" if same else "FAILED: the output differs")
    raise SystemExit(not same)
