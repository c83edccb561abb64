"""GPTQ by auto-gptq. Its solver needs a GPU, so this gives its rounding grid straight to its packer."""

import torch
from auto_gptq import BaseQuantizeConfig
from auto_gptq.modeling import LlamaGPTQForCausalLM
from auto_gptq.modeling._utils import pack_model
from auto_gptq.quantization import Quantizer
from common import load, main, matrices

VARIANTS = {"autogptq-4bit": {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}}


def make(source, folder, settings):
    config, model, grids = BaseQuantizeConfig(**settings), load(source, torch.float16), {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            grid, (rows, columns) = Quantizer(), module.weight.shape
            grid.configure(config.bits, perchannel=True, sym=config.sym)
            groups = module.weight.data.float().view(-1, config.group_size)
            grid.find_params(groups, weight=True)
            module.weight.data = grid.quantize(groups).view(rows, columns).half()
            g_idx = torch.arange(columns, dtype=torch.int32) // config.group_size
            grids[name] = (grid, grid.scale.view(rows, -1), grid.zero.view(rows, -1), g_idx)
    pack_model(model, grids, config.bits, config.group_size, use_cuda_fp16=False, desc_act=config.desc_act)
    LlamaGPTQForCausalLM(model, True, config).save_quantized(str(folder), use_safetensors=True)
    weights = matrices(model)
    for name in grids:  # it dequantises only inside the forward pass, and only to float16
        module = model.get_submodule(name)
        weights[f"{name}.weight"] = module(torch.eye(module.infeatures).half()).T
    return weights


main(make, VARIANTS)
