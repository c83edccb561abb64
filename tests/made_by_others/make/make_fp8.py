"""Block FP8 by transformers. Its loader quantises only on a GPU, so this calls the loader's operations directly."""

import torch
from common import load, main, matrices
from transformers import FineGrainedFP8Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

VARIANTS = {"fp8-block": (32, 64)}  # the operation skips a weight that the block does not divide


def make(source, folder, block):
    model = load(source)
    config = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=["lm_head"])
    quantise = FineGrainedFP8HfQuantizer(config).get_quantize_ops()
    state = model.state_dict()
    state |= quantise.convert({k: w for k, w in state.items() if k.endswith("_proj.weight")})
    model.config.quantization_config = config
    model.save_pretrained(folder, state_dict=state)
    return matrices(load(folder, torch.float32))  # without a GPU, loading dequantises


main(make, VARIANTS)
