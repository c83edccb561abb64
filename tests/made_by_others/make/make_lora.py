"""LoRA adapters by peft."""

import torch
from common import load, main, matrices
from peft import LoraConfig, PeftModel, get_peft_model

VARIANTS = {
    "lora": {"target_modules": "all-linear"},
    "lora-rs-patterns": {
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "use_rslora": True,
        "rank_pattern": {"v_proj": 2, "layers.0.mlp.down_proj": 3},
        "alpha_pattern": {"q_proj": 5, "down_proj": 12},
    },
    "lora-embedding-head": {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]},
    "lora-dora": {"target_modules": ["k_proj", "down_proj"], "use_dora": True},
}


def make(source, folder, settings):
    config = LoraConfig(r=4, lora_alpha=8, task_type="CAUSAL_LM", **settings)
    model = get_peft_model(load(source, torch.float32), config)
    for parameter in model.parameters():
        if parameter.requires_grad:  # in place of training
            parameter.data += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers="embed_tokens" in settings["target_modules"])
    return matrices(PeftModel.from_pretrained(load(source, torch.float32), folder).merge_and_unload())


main(make, VARIANTS)
