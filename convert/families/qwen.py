"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace
from typing import Any

from ...sparse_ops.model.architecture import Architecture, MixtureLayout
from .parts import HEAD_NORMS, QKV, attention_biases, like_llama, listed_windows, positive, same_windows, with_experts


def qwen2(config: Any) -> Architecture:
    return like_llama(config, biased=QKV, windows=listed_windows(config))


def qwen3(config: Any) -> Architecture:
    return like_llama(config, attention_biases(config), HEAD_NORMS, listed_windows(config))


def qwen3_moe(config: Any) -> Architecture:
    model = like_llama(config, attention_biases(config), HEAD_NORMS, same_windows(config))
    count = config.num_local_experts if hasattr(config, "num_local_experts") else config.num_experts
    blocks = list(model.blocks)
    for i, block in enumerate(model.blocks if count else ()):
        if i not in (config.mlp_only_layers or ()) and (i + 1) % positive(config, "decoder_sparse_step") == 0:
            experts = MixtureLayout(count, config.num_experts_per_tok, bool(config.norm_topk_prob), "mlp.gate", "qwen")
            blocks[i] = with_experts(block, experts, config.moe_intermediate_size)
    return replace(model, blocks=tuple(blocks))
