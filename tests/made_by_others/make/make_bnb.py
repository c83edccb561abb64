"""bitsandbytes, through transformers."""

import bitsandbytes as bnb
import torch
from common import main, matrices
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
VARIANTS = {
    "bnb-nf4": NF4,
    "bnb-nf4-double": NF4 | {"bnb_4bit_use_double_quant": True},
    "bnb-nf4-bf16-storage": NF4 | {"bnb_4bit_quant_storage": "bfloat16"},
    "bnb-fp4": NF4 | {"bnb_4bit_quant_type": "fp4"},
    "bnb-int8": {"load_in_8bit": True},
}


def make(source, folder, settings):
    config = BitsAndBytesConfig(**settings)
    AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    weights = matrices(model)
    for name, module in model.named_modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.weight.quant_state.dtype = torch.float32
            weights[f"{name}.weight"] = bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, bnb.nn.Linear8bitLt):
            weights[f"{name}.weight"] = bnb.functional.int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
    return weights


main(make, VARIANTS)
