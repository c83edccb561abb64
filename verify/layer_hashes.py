"""The hashes by which a replay finds the first module that differs.

The names belong to the receipt's format, not to the modules that a model has today: a submodule that a later release
adds is in no receipt, and every one that is named here must be in each.
"""

import torch
from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..convert.config import head_norms
from ..sparse_ops import Reference
from .hashes import get_hash
from .runners import model_logits
from .tracing import tracing

INSIDE_A_BLOCK = (
    *("input_layernorm", "self_attn", "post_attention_layernorm", "mlp"),
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)


def _blocks(model: SamebitsForCausalLM) -> list[str]:
    return [f"model.layers.{index}" for index in range(len(model.model.layers))]


def layer_hashes(model: SamebitsForCausalLM, ids: Tensor) -> dict[str, str]:
    """A verification's, from the reference."""
    inside = [f"{block}.{name}" for block in _blocks(model) for name in (*INSIDE_A_BLOCK, *head_norms(model.config))]
    names = {"model.embed_tokens", "model.rotary_emb", *inside, *_blocks(model), "model.norm", "model", "lm_head"}
    with tracing(model, get_hash, names) as hashes:
        model_logits(model, Reference(), ids)
    return hashes


def prefill(model: SamebitsForCausalLM, ids: list[int], tokens: list[int]) -> tuple[Tensor, dict[str, str]]:
    """A whole generation in one pass: the logits [tokens, vocabulary], and a generation's layer hashes."""
    with tracing(model, get_hash, {"model.embed_tokens", *_blocks(model), "model.norm"}) as hashes:
        whole = torch.tensor([ids + tokens[:-1]], device=model.device)
        logits = model(whole, use_cache=False, logits_to_keep=len(tokens)).logits[0]
    return logits.cpu(), hashes
