"""Llama, on which the others are built, and Mistral."""

from collections.abc import Collection, Sequence
from typing import Any

from ...sparse_ops.model.architecture import Architecture, BlockLayout, Projection

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION, MLP = (*QKV, "self_attn.o_proj"), ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


def like_llama(
    config: Any, biased: Collection[str] = (), head_norms: Collection[str] = (), windows: Sequence[int | None] = ()
) -> Architecture:
    width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    head_dim, kv_heads = getattr(config, "head_dim", None), config.num_key_value_heads
    head_dim = width // heads if head_dim is None else head_dim
    queries, keys = heads * head_dim, kv_heads * head_dim
    shapes = (
        (queries, width),
        (keys, width),
        (keys, width),
        (width, queries),
        (inner, width),
        (inner, width),
        (width, inner),
    )
    projections = {name: Projection(*x, name in biased) for name, x in zip(ATTENTION + MLP, shapes, strict=True)}
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), width) | dict.fromkeys(head_norms, head_dim)
    padded = [*windows, *[None] * config.num_hidden_layers][: config.num_hidden_layers]
    return Architecture(
        vocabulary=config.vocab_size,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        blocks=tuple(BlockLayout(projections, norms, config.hidden_act, window) for window in padded),
        norm_eps=config.rms_norm_eps,
        rope=config.rope_parameters or {},
        max_positions=config.max_position_embeddings,
        tied=config.tie_word_embeddings,
    )


def llama(config: Any) -> Architecture:
    return like_llama(config, biased=(ATTENTION if config.attention_bias else ()) + (MLP if config.mlp_bias else ()))


def mistral(config: Any) -> Architecture:
    return like_llama(config, windows=[config.sliding_window] * config.num_hidden_layers)
