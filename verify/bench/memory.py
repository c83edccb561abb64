"""A model's size, and how its memory grows with the context."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...convert import SamebitsForCausalLM
from ...sparse_ops import BadInput
from ...sparse_ops.model.modules import Linear
from ..inputs import seeded_ids
from ..memory import release_memory
from .timing import clock

STATUS = Path("/proc/self/status")


@dataclass(frozen=True)
class ContextCost:
    tokens: int
    cache_bytes: int
    peak_bytes: int  # the most that the process grew during the prefill, cache included
    seconds: float


def size_ratios(model: SamebitsForCausalLM) -> tuple[float, float]:
    """The blocks' linear layers over the same in float16: as stored, and as held on the model's device."""
    layers = [module for module in model.model.layers.modules() if isinstance(module, Linear)]
    matrices = [matrix for layer in layers for matrix in layer.matrices()]
    tensors = [x for matrix in matrices for x in matrix.packed.tensors.values()]
    held = sum(x.untyped_storage().nbytes() for x in tensors if x.device == model.device)
    float16 = sum(2 * layer.m * layer.n for layer in layers)
    return sum(matrix.nbytes for matrix in matrices) / float16, held / float16


def check_measurable(device: torch.device) -> None:
    if device.type == "cpu" and not STATUS.exists():
        raise BadInput("--contexts needs the peak of a process's memory, which only Linux lets it reset")


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", STATUS.read_text())
    assert found
    return int(found[1]) << 10


def _growth(call: Callable[[], Tensor], device: torch.device) -> tuple[int, float]:
    """The most that memory grows during the call, and its seconds."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        seconds = clock(lambda: call().cpu())
        return torch.cuda.max_memory_allocated(device) - before, seconds
    release_memory()  # or the call would reuse freed pages, unseen
    STATUS.with_name("clear_refs").write_text("5")  # resets the peak
    before, seconds = _resident("VmRSS"), clock(call)
    return _resident("VmHWM") - before, seconds


def context_cost(model: SamebitsForCausalLM, tokens: int) -> ContextCost:
    ids, cache = seeded_ids(model.config.vocab_size, tokens).to(model.device), model.new_cache()
    model(ids if ids.is_cuda else ids[:, :2], logits_to_keep=1)  # compiles the kernels, or records the program
    peak, seconds = _growth(lambda: model.logits(ids, cache=cache, logits_to_keep=1), model.device)
    return ContextCost(tokens, cache.store.integers.nbytes + cache.store.scales.nbytes, peak, seconds)
