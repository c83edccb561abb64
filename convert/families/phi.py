"""Phi-3, Phi-3.5 and Phi-4, which are all of the type phi3."""

from dataclasses import replace
from typing import Any

from ...sparse_ops.model.architecture import ROTARY, Architecture, Projection
from .parts import MLP, QKV, each_block, like_llama, same_windows


def phi3(config: Any) -> Architecture:
    """Layers with one input are one matrix, and RoPE may turn only the start of a head."""
    model = like_llama(config, windows=same_windows(config))
    apart, rope = model.blocks[0].projections, dict(model.ropes[ROTARY])
    projections = {
        "self_attn.qkv_proj": Projection(sum(apart[name].m for name in QKV), model.width),
        "self_attn.o_proj": apart["self_attn.o_proj"],
        "mlp.gate_up_proj": Projection(sum(apart[name].m for name in MLP[:2]), model.width),
        "mlp.down_proj": apart["mlp.down_proj"],
    }
    turned = int(model.head_dim * rope.pop("partial_rotary_factor", 1))
    model = each_block(model, projections=projections)
    return replace(model, ropes={ROTARY: rope}, turned=None if turned == model.head_dim else turned)
