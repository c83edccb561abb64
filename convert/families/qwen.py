"""Qwen2 and Qwen3."""

from typing import Any

from ...sparse_ops.model.architecture import Architecture
from .llama import ATTENTION, QKV, like_llama


def _windows(config: Any) -> list[int | None]:
    return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]


def qwen2(config: Any) -> Architecture:
    return like_llama(config, biased=QKV, windows=_windows(config))


def qwen3(config: Any) -> Architecture:
    biased = ATTENTION if config.attention_bias else ()
    return like_llama(config, biased, head_norms=("self_attn.q_norm", "self_attn.k_norm"), windows=_windows(config))
