"""Calibration tokens: from a file, or written by the model itself."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ...sparse_ops import BadInput, Sampler, seeded
from ..hf import build_model
from ..hub import load_tokenizer
from ..sources.base import BaseModel
from ..text.documents import file_ids
from .settings import Settings

BATCH = 32


def from_file(base: BaseModel, path: Path, settings: Settings) -> Tensor:
    assert base.folder is not None
    ids = file_ids(load_tokenizer(base.folder), path, base.config.vocab_size, settings.samples * settings.context)
    if (enough := len(ids) // settings.context) < settings.samples:
        raise BadInput(
            f"{path} has enough text for {enough} samples of {settings.context} tokens, not {settings.samples}; "
            "give more text, or lower --samples or --context"
        )
    return ids.view(settings.samples, -1)


def self_written(base: BaseModel, settings: Settings, advance: Callable[[float], None]) -> Tensor:
    """Each sample starts with a random token. The exact 8-bit model writes the rest, so any machine gets the same."""
    model, start = build_model(base, bits=8), base.config.bos_token_id
    start = start if start is not None and 0 <= start < base.config.vocab_size else None  # some configs say -1 for none
    samples = seeded.integers((settings.samples, settings.context), base.config.vocab_size, settings.seed)
    if start is not None:
        samples[:, 0] = start
    for first in range(0, settings.samples, BATCH):
        batch, cache = samples[first : first + BATCH], model.new_cache()
        for place in range(1, settings.context):
            logits = model.logits(batch[:, place - 1 : place], cache=cache)[:, 0]
            if place > 1 or start is None:
                sampler, step = Sampler(temperature=1, seed=settings.seed), place * settings.samples + first
                batch[:, place] = torch.tensor([sampler(row, step + i) for i, row in enumerate(logits)])
            advance((first + len(batch) * (place + 1) / settings.context) / settings.samples)
    return samples
