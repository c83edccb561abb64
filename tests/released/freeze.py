"""Writes one of each kind of file that users keep, into a folder named after the installed release.

Run it once, on the commit that is released: `python tests/released/freeze.py`. What it wrote never changes again.
"""

import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from conftest import write_tokenizer
from helpers import tiny
from onnx_models import write_model

from samebits.convert import load, make_reproducible, save_onnx
from samebits.convert.synthetic import write_sources
from samebits.scripts.main import main
from samebits.sparse_ops import seeded, stable_randn
from samebits.verify import get_hash

SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 1, "head_dim": 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 1024}
FAMILIES = {
    "llama": {"num_hidden_layers": 2, "attention_bias": True},
    "mistral": {"sliding_window": 64, "tie_word_embeddings": False},
    "qwen2": {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 0},
    "qwen3": {"rope_parameters": YARN},
}
GRAPH = """graph (int64[n, t] ids, float[n, t, 8] x) => (float[n, t, 8] y, float[n, t, 8] chances) {
    e = Gather(table, ids)  sum = Add(e, x)  normed = LayerNormalization(sum, gain)
    product = MatMul(normed, w)  y = Gelu(product)  chances = Softmax(y)
}"""


def run(*words):
    assert main([str(word) for word in words]) == 0


def write_checkpoints(sources):
    for family, changes in FAMILIES.items():
        base, factors = write_sources(sources / family, tiny(model_type=family, **SIZES | changes))
        write_tokenizer(base)
        for bits in (16, 8):
            for kind, options in (("sparse", ["--tensors_path", factors]), ("dense", [])):
                name = f"{family}-{kind}-{bits}"
                run("convert", "--base_model", base, *options, "--bits", bits, "--output", f"checkpoints/{name}")
    llama = ["--base_model", sources / "llama/base", "--tensors_path", sources / "llama/factors"]
    run("convert", *llama, "--torch_pt_path", "model.pt", "--save_per_layer", "layers")


def write_graphs():
    weights = {name: stable_randn(shape, name) for name, shape in {"table": (9, 8), "gain": 8, "w": (8, 8)}.items()}
    write_model(Path("graph"), GRAPH, weights)
    np.savez("graph/inputs.npz", ids=seeded.integers((2, 5), 9, 0).numpy(), x=stable_randn((2, 5, 8), 0).numpy())
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).eval()
    exact = make_reproducible(module, (torch.ones(2, 8),))
    for node in exact.skeleton.graph.node:  # they name this machine's files
        node.ClearField("metadata_props")
    save_onnx(exact, "graph/captured.onnx")


def write_receipts(checkpoint):
    Path("receipts").mkdir()
    Path("text.txt").write_text(" ".join(f"w{i}" for i in seeded.integers((200,), 64, 0).tolist()) + "\n")
    sampling = ["--seed", 3, "--top_p", 0.9, "--top_k", 40, "--max_new_tokens", 12]
    for name, words in {
        "verification": ["verify", checkpoint],
        "verification-of-a-prompt": ["verify", checkpoint, "--prompt", "w4 w5 w6"],
        "verification-of-qwen3": ["verify", "checkpoints/qwen3-sparse-8", "--tokens", 6],
        "generation": ["generate", checkpoint, "--prompt", "w4 w5 w6", *sampling],
        "generation-of-a-chat": ["generate", checkpoint, "--prompt", "w4 w5", "--chat", "--max_new_tokens", 8],
        "graph": ["verify", "graph/model.onnx", "--tokens", 5],
        "graph-with-inputs": ["verify", "graph/model.onnx", "--inputs", "graph/inputs.npz"],
        "graph-captured": ["verify", "graph/captured.onnx", "--tokens", 8],
        "graph-exported": ["verify", "onnx/llama-sparse-16", "--tokens", 5],
    }.items():
        run(*words, "--receipt", f"receipts/{name}.json")
    run("finetune", checkpoint, "--text", "text.txt", "--context", 16, "--steps", 3, "--dropout", 0.1, "--output=tuned")


def write_hashes():
    ids, hashes = seeded.integers((1, 48), 64, 0), {}
    for path in [*sorted(Path("checkpoints").iterdir()), Path("tuned"), Path("model.pt")]:
        model = load(path)
        hashes[str(path)] = {"model": get_hash(model), "output": get_hash(model(ids).logits)}
    Path("hashes.json").write_text(json.dumps(hashes, indent=1) + "\n")


if __name__ == "__main__":
    (folder := Path(__file__).resolve().parent / version("samebits")).mkdir()
    os.chdir(folder)
    with TemporaryDirectory() as scratch:
        write_checkpoints(Path(scratch))
    for name in ("llama-sparse-16", "mistral-dense-8", "qwen3-sparse-8"):
        run("export", f"checkpoints/{name}", "--output", f"onnx/{name}")
    for kind in ("hf", "legacy"):
        run("export", "checkpoints/mistral-sparse-16", "--format", kind, "--output", kind)
    write_graphs()
    write_receipts("checkpoints/llama-sparse-16")
    write_hashes()
