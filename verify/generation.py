"""Seeded, timed generation through transformers' own `generate`."""

import statistics
import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from ..sparse_ops import BadInput, Sampler
from .hashes import get_hash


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
            self.hashes.append(get_hash(scores[0]))
        self.times.append(time.perf_counter())
        scores[0, token] = torch.inf
        return scores


def prompt_ids(tokenizer: Any, prompt: str, chat: bool) -> Tensor:
    if not chat:
        ids = tokenizer(prompt).input_ids
    elif tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        raise BadInput("this model has no chat template; leave out --chat, or use an Instruct model")
    if not ids:
        raise BadInput("the prompt is empty")
    return torch.tensor([ids])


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
    choose, stored = _Choose(sampler, hashing), model.generation_config
    ends = stored.eos_token_id if stop else None
    model.generation_config = type(stored)(eos_token_id=ends, pad_token_id=0, use_cache=True)
    start = time.perf_counter()
    try:
        ids = ids.to(model.device)
        options = {
            "max_new_tokens": new_tokens,
            "logits_processor": LogitsProcessorList([choose]),
            "streamer": streamer,
        }
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    finally:
        model.generation_config = stored
    gaps = [later - earlier for earlier, later in pairwise(choose.times)]
    rate = 1 / statistics.median(gaps) if gaps else None
    return Generation(
        output[0, ids.shape[1] :].tolist(), choose.times[0] - start, rate, choose.times[-1] - start, choose.hashes
    )
