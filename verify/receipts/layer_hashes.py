"""The hashes by which a replay finds the first module that differs.

The names come from the architecture, not from the modules that a model has today: a submodule that a later release
adds is in no receipt, and every one that is named here must be in each.
"""

import torch
from torch import Tensor

from ...convert import SamebitsForCausalLM
from ...sparse_ops import Reference
from ..guard.tracing import tracing
from ..hashes import get_hash
from ..runners import model_logits
from .kinds import generation_layers


def _blocks(model: SamebitsForCausalLM) -> list[str]:
    return generation_layers(len(model.model.layers))[1:-1]


def layer_hashes(model: SamebitsForCausalLM, ids: Tensor) -> dict[str, str]:
    """A verification's, from the reference."""
    layout = model.model.architecture
    inside = [
        *layout.projections(),
        *layout.norms(),
        *(f"{x}.{part}" for x in _blocks(model) for part in ("self_attn", "mlp")),
    ]
    names = {
        "model.embed_tokens",
        *(f"model.{name}" for name in layout.ropes),
        *inside,
        *_blocks(model),
        "model",
        "lm_head",
    }
    with tracing(model, get_hash, names) as hashes:
        model_logits(model, Reference(), ids)
    return hashes


def prefill(model: SamebitsForCausalLM, ids: list[int], tokens: list[int]) -> tuple[Tensor, dict[str, str]]:
    """A whole generation in one pass: the logits [tokens, vocabulary], and a generation's layer hashes."""
    with tracing(model, get_hash, generation_layers(len(model.model.layers))) as hashes:
        logits = model.logits(torch.tensor([ids + tokens[:-1]]), logits_to_keep=len(tokens))[0]
    return logits.cpu(), hashes
