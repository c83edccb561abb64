"""MLX, by mlx-lm's convert."""

import tempfile

import mlx.core as mx
import numpy as np
import torch
from common import main, scratch_source
from mlx_lm import convert
from mlx_lm.utils import load_model

LAYERS = {"q_proj": (2, 32), "k_proj": (8, 128), "o_proj": (5, 64), "up_proj": (3, 32), "down_proj": (6, 64)}


def per_layer(path, module):
    name = path.rpartition(".")[2]
    if name in LAYERS:
        return {"bits": LAYERS[name][0], "group_size": LAYERS[name][1]}
    return name != "v_proj"


VARIANTS = {f"mlx-{bits}bit": {"q_bits": bits, "q_group_size": 64} for bits in (2, 3, 4, 5, 6, 8)} | {
    "mlx-mixed": {"q_bits": 4, "q_group_size": 64, "quant_predicate": per_layer},
    "mlx-mixed-3-6": {"quant_predicate": "mixed_3_6", "q_group_size": 64},
    "mlx-mxfp4": {"q_mode": "mxfp4"},
}


def make(source, folder, settings):
    with tempfile.TemporaryDirectory() as scratch:
        convert(scratch_source(source, scratch), str(folder), quantize=True, **settings)
    model, config = load_model(folder)
    model.set_dtype(mx.float32)
    weights = {}
    for name, m in model.named_modules():
        if "scales" in m:
            weight = mx.dequantize(m.weight, m.scales, m.get("biases"), m.group_size, m.bits, m.mode, dtype=mx.float32)
        elif "weight" in m and m.weight.ndim == 2:
            weight = m.weight
        else:
            continue
        weights[f"{name}.weight"] = torch.from_numpy(np.array(weight))
    if config["tie_word_embeddings"]:
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    return weights


main(make, VARIANTS)
