"""Seeded, timed generation through transformers' own `generate`."""

import copy
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ...sparse_ops import Sampler
from ..digest import tensor_digest


@dataclass(frozen=True)
class Generation:
    tokens: list[int]  # the new ones
    first_token_seconds: float
    tokens_per_second: float | None  # the median, after the first
    seconds: float
    logit_hashes: list[str]  # one a step, if they were asked for


class _Choose(LogitsProcessor):
    """Leaves greedy search only the sampler's token to pick."""

    def __init__(self, sampler: Sampler, hashing: bool) -> None:
        self.sampler, self.hashing = sampler, hashing
        self.hashes: list[str] = []
        self.times: list[float] = []

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        token = self.sampler(scores[0], step=len(self.times))
        if self.hashing:
            self.hashes.append(tensor_digest(scores[0]))
        self.times.append(time.perf_counter())
        scores[0, token] = torch.inf
        return scores


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else torch.as_tensor(ends).flatten().tolist()


def generate(
    model: Any,
    ids: Tensor,
    new_tokens: int,
    sampler: Sampler,
    streamer: Any = None,
    stop: bool = True,
    hashing: bool = False,
) -> Generation:
    """Only `sampler` chooses tokens. Of the model's generation settings, only its end tokens count, if `stop`."""
    # `generate` fills each unset option from the model's settings, which other threads may be using.
    choose, plain = _Choose(sampler, hashing), copy.copy(model)
    ends = end_tokens(model) if stop else []
    plain.generation_config = GenerationConfig(eos_token_id=ends or None, pad_token_id=0, use_cache=True)
    options = {"max_new_tokens": new_tokens, "logits_processor": LogitsProcessorList([choose]), "streamer": streamer}
    start, ids = time.perf_counter(), ids.to(model.device)
    output = plain.generate(ids, attention_mask=torch.ones_like(ids), **options)
    gaps = [later - earlier for earlier, later in pairwise(choose.times)]
    rate = 1 / statistics.median(gaps) if gaps else None
    return Generation(
        output[0, ids.shape[1] :].tolist(), choose.times[0] - start, rate, choose.times[-1] - start, choose.hashes
    )
