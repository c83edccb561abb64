"""GPTQ by gptqmodel."""

import tempfile

import torch
from common import main, matrices, samples, scratch_source
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

ASYM = {"sym": False}
VARIANTS = {
    "gptq-4bit": {},
    "gptq-4bit-asym-actorder": ASYM | {"desc_act": True},
    "gptq-4bit-v2": ASYM | {"format": "gptq_v2"},
    "gptq-4bit-rows": {"group_size": -1},
    "gptq-2bit": ASYM | {"bits": 2},
    "gptq-2bit-zero": ASYM | {"bits": 2, "positive_rows": True},
    "gptq-3bit": ASYM | {"bits": 3},
    "gptq-8bit": {"bits": 8},
    "gptq-dynamic-head": {
        "lm_head": True,
        "dynamic": {
            r"+:.*\.q_proj": {"bits": 8, "group_size": 64},
            r"+:.*\.(gate|up)_proj": {"bits": 2},
            r"+:.*\.down_proj": {"group_size": -1},
            r"-:.*\.v_proj": {},
        },
    },
}


def make(source, folder, settings):
    defaults = {"bits": 4, "group_size": 32, "desc_act": False, "act_group_aware": False, "offload_to_disk": False}
    with tempfile.TemporaryDirectory() as scratch:
        settings = defaults | settings
        positive_rows = settings.pop("positive_rows", False)
        config = QuantizeConfig(**settings)
        model = GPTQModel.load(scratch_source(source, scratch), config, device="cpu", dtype=torch.float16)
        if positive_rows:  # their zero points are 0, which version 1 stores by borrowing from the next field
            model.model.model.layers[0].mlp.down_proj.weight.data[::5].abs_()
        data = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples(source).tolist()]
        model.quantize(data, backend=BACKEND.TORCH)
        model.save(str(folder))
    model = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    weights = matrices(model)
    for name, module in model.named_modules():
        if hasattr(module, "qweight"):
            module.scales = module.scales.float()
            weights[f"{name}.weight"] = module.dequantize_weight().T
    return weights


main(make, VARIANTS)
