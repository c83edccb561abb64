"""Calibration tokens: from a file, or written by the model itself."""

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ...sparse_ops import BadInput, Sampler, seeded
from ..hf import build_model
from ..sources.base import BaseModel
from ..text.documents import file_ids

BATCH = 40
MAX_TOKENS = 2**28  # their activations are held in memory, and would take terabytes
HELD_OUT = 2  # samples beyond those asked for, on which the result is judged


class Calibration(Protocol):
    SPREAD: ClassVar[int]  # a file's samples lie evenly over up to so many times their own length

    @property
    def samples(self) -> int: ...
    @property
    def context(self) -> int: ...
    @property
    def seed(self) -> int: ...


def check_amount(settings: Calibration) -> None:
    if settings.samples < 1 or settings.context < 2:
        raise BadInput("calibration needs at least one sample of two tokens")
    if (tokens := settings.samples * settings.context) > MAX_TOKENS:
        raise BadInput(f"{tokens} calibration tokens are more than {MAX_TOKENS}; lower --samples or --context")


def from_file(base: BaseModel, path: Path, settings: Calibration) -> Tensor:
    """The samples, and as many held-out ones as the file has text for."""
    if (tokenizer := base.tokenizer()) is None:
        raise BadInput(f"{base.paths[0]} has no tokenizer, so it cannot take text")
    most = (count := settings.samples + HELD_OUT) * settings.context * settings.SPREAD
    ids = file_ids(tokenizer, path, base.config.vocab_size, most)
    if (enough := len(ids) // settings.context) < settings.samples:
        raise BadInput(
            f"{path} has enough text for {enough} samples of {settings.context} tokens, not {settings.samples}; "
            "give more text, or ask for less"
        )
    windows = ids[: enough * settings.context].view(enough, -1)
    if enough <= count:
        return windows
    chosen = torch.arange(settings.samples) * enough // settings.samples
    others = torch.tensor(sorted({*range(enough)} - {*chosen.tolist()}))
    return windows[torch.cat([chosen, others[(2 * torch.arange(HELD_OUT) + 1) * len(others) // (2 * HELD_OUT)]])]


def self_written(base: BaseModel, settings: Calibration, advance: Callable[[float], None]) -> Tensor:
    """Each sample starts with a random token. The exact 8-bit model writes the rest, so any machine gets the same."""
    model, start, count = build_model(base, bits=8), base.config.bos_token_id, settings.samples + HELD_OUT
    start = start if start is not None and 0 <= start < base.config.vocab_size else None  # some configs say -1 for none
    samples = seeded.integers((count, settings.context), base.config.vocab_size, settings.seed)
    if start is not None:
        samples[:, 0] = start
    for first in range(0, count, BATCH):
        batch, cache = samples[first : first + BATCH], model.new_cache()
        for place in range(1, settings.context):
            logits = model.logits(batch[:, place - 1 : place], cache=cache)[:, 0]
            if place > 1 or start is None:
                sampler, step = Sampler(temperature=1, seed=settings.seed), place * count + first
                batch[:, place] = torch.tensor([sampler(row, step + i) for i, row in enumerate(logits)])
            advance((first + len(batch) * (place + 1) / settings.context) / count)
    return samples
