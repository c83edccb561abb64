"""A tiny random model of each family, as stock transformers writes it."""

import copy

from transformers import AutoConfig, AutoModelForCausalLM

from samebits.sparse_ops import stable_randn

WINDOW = 9
SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 64}
SIZES |= {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "mistral": {"head_dim": 20, "sliding_window": WINDOW},
    "ministral": MIXED | {"head_dim": 12},
    "qwen2": {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
    },
    "qwen3": {"head_dim": 18, "attention_bias": True},
    "gemma2": MIXED
    | {"head_dim": 16, "query_pre_attn_scalar": 7, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": MIXED
    | {
        "head_dim": 20,
        "query_pre_attn_scalar": 30,
        "attention_bias": True,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "phi3": {"sliding_window": WINDOW, "partial_rotary_factor": 0.5},
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": WINDOW, "mlp_bias": True},
    "granite": {
        "embedding_multiplier": 5.0,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.4,
        "logits_scaling": 3.0,
        "attention_bias": True,
    },
    "olmo2": {"attention_bias": True},
    "mixtral": {"num_local_experts": 4, "sliding_window": WINDOW},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    "gpt_oss": MIXED | {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16, "intermediate_size": 64},
}
MIXTURES = ["mixtral", "qwen3_moe", "gpt_oss"]


def stock_model(kind, **changes):
    """No bias is 0 and no norm's weight is 1, as they would be in a new model. gpt-oss's gates reach their limit."""
    config = AutoConfig.for_model(kind, **copy.deepcopy(SIZES | FAMILIES[kind] | changes))
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for name, x in stock.requires_grad_(False).named_parameters():
        size = 4 if name.endswith("gate_up_proj_bias") else 1 if name.endswith("sinks") else 1 / 8
        x.copy_(stable_randn(x.shape, name) * size + ("norm" in name and "gemma" not in kind))
    return stock.eval()


def write_stock(folder, kind, **changes):
    (stock := stock_model(kind, **changes)).save_pretrained(folder)
    return stock
