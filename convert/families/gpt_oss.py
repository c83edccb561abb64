"""gpt-oss."""

from dataclasses import replace
from typing import Any

from ...sparse_ops.arithmetic import Curve
from ...sparse_ops.model.architecture import Architecture, MixtureLayout
from .parts import attention_biases, each_block, like_llama, listed_windows, positive, with_experts

SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # which early configs leave out


def gpt_oss(config: Any) -> Architecture:
    alpha, limit = (positive(config, key) if hasattr(config, key) else x for key, x in SWIGLU.items())
    model = like_llama(config, attention_biases(config), windows=listed_windows(config))
    model = each_block(model, curve=Curve(alpha, limit=limit, shift=1.0))
    experts = MixtureLayout(config.num_local_experts, config.num_experts_per_tok, True, "mlp.router", "gpt_oss")
    blocks = tuple(with_experts(block, experts, config.intermediate_size, biased=True) for block in model.blocks)
    return replace(model, blocks=blocks, sinks=True)
