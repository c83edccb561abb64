"""Gemma 2, and the text model of Gemma 3."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...sparse_ops import BadInput
from ...sparse_ops.model.architecture import LOCAL_ROTARY, ROTARY, Architecture
from .parts import (
    FULL,
    HEAD_NORMS,
    SLIDING,
    attention_biases,
    each_block,
    like_llama,
    listed_windows,
    positive,
    unless_one,
)

LARGEST_CAP = 1000  # a capped value is good to about a ten-millionth of the cap


def _cap(config: Any, key: str) -> float | None:
    if getattr(config, key) is not None and positive(config, key) > LARGEST_CAP:
        raise BadInput(f"the config's {key} is above {LARGEST_CAP}; for no cap, set it to null")
    return None if getattr(config, key) is None else positive(config, key)


def _gemma(config: Any, head_norms: Collection[str]) -> Architecture:
    if getattr(config, "use_bidirectional_attention", None):
        raise BadInput("the config's use_bidirectional_attention makes attention see ahead; only causal models work")
    model = like_llama(config, attention_biases(config), head_norms, listed_windows(config), config.hidden_activation)
    around_mlp = dict.fromkeys(("pre_feedforward_layernorm", "post_feedforward_layernorm"), model.width)
    return replace(
        each_block(model, norms={**model.blocks[0].norms, **around_mlp}),
        norm_offset=1.0,
        embedding_scale=math.sqrt(model.width),
        query_scale=unless_one(math.sqrt(model.head_dim / positive(config, "query_pre_attn_scalar"))),
        logit_cap=_cap(config, "final_logit_softcapping"),
    )


def gemma2(config: Any) -> Architecture:
    return replace(_gemma(config, ()), score_cap=_cap(config, "attn_logit_softcapping"))


def gemma3(config: Any) -> Architecture:
    """The sliding blocks have a RoPE of their own."""
    if config.attn_logit_softcapping is not None:
        raise BadInput("attn_logit_softcapping is unsupported in Gemma 3, where transformers does not apply it")
    model, ropes = _gemma(config, HEAD_NORMS), config.rope_parameters
    blocks = tuple(replace(block, rotary=LOCAL_ROTARY) if block.window else block for block in model.blocks)
    local = {LOCAL_ROTARY: ropes[SLIDING]} if any(model.windows) else {}
    return replace(model, blocks=blocks, ropes={ROTARY: ropes[FULL]} | local)
