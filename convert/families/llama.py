"""Llama, and three close relatives."""

import math
from dataclasses import replace
from typing import Any

from ...sparse_ops import BadInput
from ...sparse_ops.model.architecture import ROTARY, Architecture
from .parts import HEAD_NORMS, MLP, attention_biases, each_block, like_llama, listed_windows, positive, unless_one


def _biases(config: Any) -> tuple[str, ...]:
    return attention_biases(config) + (MLP if config.mlp_bias else ())


def llama(config: Any) -> Architecture:
    return like_llama(config, _biases(config))


def smollm3(config: Any) -> Architecture:
    """Despite its name, `no_rope_layers` is 1 for a block that has RoPE."""
    model = like_llama(config, _biases(config), windows=listed_windows(config))
    if len(config.no_rope_layers) < len(model.blocks):
        raise BadInput(f"no_rope_layers has {len(config.no_rope_layers)} entries, for {len(model.blocks)} blocks")
    pairs = zip(model.blocks, config.no_rope_layers, strict=False)
    return replace(model, blocks=tuple(replace(block, rotary=ROTARY if turns else None) for block, turns in pairs))


def granite(config: Any) -> Architecture:
    return replace(
        model := llama(config),
        input_scale=unless_one(positive(config, "embedding_multiplier")),
        query_scale=unless_one(positive(config, "attention_multiplier") * math.sqrt(model.head_dim)),
        residual_scale=unless_one(positive(config, "residual_multiplier")),
        logit_scale=unless_one(1 / positive(config, "logits_scaling")),
    )


def olmo2(config: Any) -> Architecture:
    """Its norms come after attention and the MLP, and those of q and k span all the heads."""
    model = like_llama(config, attention_biases(config))
    norms = dict.fromkeys(("post_attention_layernorm", "post_feedforward_layernorm"), model.width)
    norms |= {
        name: heads * model.head_dim for name, heads in zip(HEAD_NORMS, (model.heads, model.kv_heads), strict=True)
    }
    return each_block(model, norms=norms)
