"""A tiny model of each further family through llama.cpp's converter, with its logits. Give its source folder."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from make_gguf import IDS, OUT, open_model, save_model
from safetensors.torch import load_file, save_file

# It knows a byte-level vocabulary only by its hash, so every family gets the same SentencePiece one.
CONVERTER = """
import runpy, sys
sys.path.insert(0, folder := sys.argv.pop(1))
from conversion import get_model_class
kind = get_model_class(sys.argv.pop(1))
kind.set_vocab = kind._set_vocab_sentencepiece
runpy.run_path(f"{folder}/convert_hf_to_gguf.py", run_name="__main__")
"""
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5, 2, 3], "long_factor": [9, 9, 9]}
TWO = {"hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9}
MODELS = {
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 9},
    "granite": {
        "embedding_multiplier": 5,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.4,
        "logits_scaling": 3,
    },
    "mixtral": {"num_local_experts": 4},
    "olmo2": {},
    "phi3": {"rope_parameters": LONGROPE, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 512}
    | {"max_position_embeddings": 8192},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "smollm3": {"num_hidden_layers": 4},
}


def as_mxfp4(folder):
    """Random codes in the place of the experts' weights."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if name.endswith("_proj") and ".experts." in name]:
        experts, n, m = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, m, n // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, m, n // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))


def make_model(family, folder):
    save_model(folder, family, TWO | MODELS[family])
    if family == "gpt_oss":
        as_mxfp4(folder)
    (kind,), path = json.loads((folder / "config.json").read_text())["architectures"], OUT / f"{family}.gguf"
    command = [sys.executable, "-c", CONVERTER, sys.argv[1], kind, folder, "--outfile", path, "--outtype"]
    subprocess.run([*command, "q8_0" if family in ("gpt_oss", "mixtral", "qwen3_moe") else "f16"], check=True)
    (model := open_model(path, logits_all=True, n_ctx=64)).eval(IDS)
    np.save(OUT / f"{family}.npy", model.scores[: len(IDS)].astype(np.float16))


if __name__ == "__main__":
    for family in MODELS:
        with TemporaryDirectory() as scratch:
            make_model(family, Path(scratch))
