"""Mistral and Mixtral."""

from dataclasses import replace
from typing import Any

from ...sparse_ops.model.architecture import Architecture, MixtureLayout
from .parts import like_llama, listed_windows, same_windows, with_experts


def mistral(config: Any) -> Architecture:
    return like_llama(config, windows=same_windows(config))


def ministral(config: Any) -> Architecture:
    """transformers' name for a Mistral that lists which blocks slide."""
    return like_llama(config, windows=listed_windows(config))


def mixtral(config: Any) -> Architecture:
    model = mistral(config)
    experts = MixtureLayout(config.num_local_experts, config.num_experts_per_tok, True, "mlp.gate", "mixtral")
    return replace(model, blocks=tuple(with_experts(x, experts, config.intermediate_size) for x in model.blocks))
