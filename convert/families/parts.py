"""What the families are built from: a Llama, and ways to change it."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...sparse_ops import BadInput
from ...sparse_ops.arithmetic import GELU, MAX_KEYS, Curve
from ...sparse_ops.model.architecture import ROTARY, STACKS, Architecture, BlockLayout, MixtureLayout, Projection

QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION, MLP = (*QKV, "self_attn.o_proj"), ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
FULL, SLIDING = "full_attention", "sliding_attention"
CURVES: dict[str, Curve | None] = {"silu": None, "swish": None, "gelu_pytorch_tanh": GELU, "gelu_new": GELU}


def positive(config: Any, key: str) -> float:
    if type(value := getattr(config, key)) not in (int, float) or not 2**-40 <= value <= 2**40:
        raise BadInput(f"the config's {key} is {value!r}; it must be a positive number")
    return float(value)


def unless_one(factor: float) -> float | None:
    return None if math.isclose(factor, 1, rel_tol=2**-26) else factor


def listed_windows(config: Any) -> list[int | None]:
    if odd := [kind for kind in config.layer_types if kind not in (FULL, SLIDING)]:
        raise BadInput(f"a layer of the type '{odd[0]}' is unsupported; only {FULL} and {SLIDING} work")
    return [config.sliding_window if kind == SLIDING else None for kind in config.layer_types]


def same_windows(config: Any) -> list[int | None]:
    return [config.sliding_window] * config.num_hidden_layers


def attention_biases(config: Any) -> tuple[str, ...]:
    return ATTENTION if config.attention_bias else ()


def like_llama(
    config: Any,
    biased: Collection[str] = (),
    head_norms: Collection[str] = (),
    windows: Sequence[int | None] = (),
    activation: str | None = None,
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
    if (activation := activation or config.hidden_act) not in CURVES:
        raise BadInput(f"the activation '{activation}' is unsupported; it must be one of {', '.join(CURVES)}")
    # No text is longer than MAX_KEYS, so a wider window is the same as that one.
    padded = [min(x, MAX_KEYS) if type(x) is int else x for x in padded]
    return Architecture(
        vocabulary=config.vocab_size,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        blocks=tuple(BlockLayout(projections, norms, CURVES[activation], window) for window in padded),
        norm_eps=config.rms_norm_eps,
        ropes={ROTARY: config.rope_parameters or {}},
        max_positions=config.max_position_embeddings,
        tied=config.tie_word_embeddings,
    )


def each_block(model: Architecture, **changes: Any) -> Architecture:
    return replace(model, blocks=tuple(replace(block, **changes) for block in model.blocks))


def without(named: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: x for name, x in named.items() if name not in names}


def with_experts(block: BlockLayout, experts: MixtureLayout, inner: int, biased: bool = False) -> BlockLayout:
    width = block.projections[QKV[0]].n
    shapes = (experts.count * inner, width), (experts.count * inner, width), (experts.count * width, inner)
    layers = {experts.router: (experts.count, width)} | dict(zip(STACKS, shapes, strict=True))
    own = {name: Projection(m, n, biased) for name, (m, n) in layers.items()}
    return replace(block, projections=without(block.projections, MLP) | own, experts=experts)
