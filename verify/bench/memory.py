"""A model's size, and how its memory grows with the context."""

import ctypes
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from ...convert import SamebitsForCausalLM
from ...sparse_ops.modules import Linear
from ..inputs import seeded_ids
from .layers import weight_bytes
from .timing import clock


@dataclass(frozen=True)
class ContextCost:
    tokens: int
    cache_bytes: int
    peak_bytes: int  # the most that the process grew during the prefill, cache included
    seconds: float


def size_ratios(model: SamebitsForCausalLM) -> tuple[float, float]:
    """The blocks' linear layers over the same in float16: as stored, and as held in memory."""
    layers = [module for module in model.model.layers.modules() if isinstance(module, Linear)]
    tensors = (x for layer in layers for matrix in layer.matrices() for x in matrix.packed if torch.is_tensor(x))
    float16 = sum(2 * layer.m * layer.n for layer in layers)
    return sum(map(weight_bytes, layers)) / float16, sum(x.untyped_storage().nbytes() for x in tensors) / float16


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) << 10


def context_cost(model: SamebitsForCausalLM, tokens: int) -> ContextCost:
    ids, cache = seeded_ids(model.config.vocab_size, tokens), model.new_cache()
    model(ids[:, :2], logits_to_keep=1)  # records the program
    ctypes.CDLL(None).malloc_trim(0)  # or the prefill would reuse freed pages, unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    seconds = clock(lambda: model(ids, cache=cache, logits_to_keep=1))
    held = cache.store.integers.nbytes + cache.store.scales.nbytes
    return ContextCost(tokens, held, _resident("VmHWM") - before, seconds)
