"""Perplexity on a text, and agreement with the model that a checkpoint was made from."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..convert.base import BaseModel
from ..convert.documents import file_ids
from ..convert.hf import load_model
from ..convert.hub import load_tokenizer
from ..sparse_ops import BadInput
from .quality import agreement, stock_model


@dataclass(frozen=True)
class Evaluation:
    windows: int
    context: int
    tokens: int  # that were predicted: all but the first of each window
    perplexity: float
    base_perplexity: float | None = None
    mean_kl: float | None = None
    top1_agreement: float | None = None


def _surprise(logits: Tensor, following: Tensor) -> float:
    return float(torch.nn.functional.cross_entropy(logits, following, reduction="none").double().sum())


@torch.no_grad()
def evaluate(
    checkpoint: str | Path,
    text: str | Path,
    *,
    context: int = 512,
    windows: int | None = None,
    base_model: str | Path | None = None,
    device: str = "cpu",
    advance: Callable[[float], None] = lambda done: None,
) -> Evaluation:
    """The text is tokenised whole and cut into windows that do not overlap. A shorter text is one window."""
    model, limit = load_model(checkpoint, device), windows and windows * context
    ids = file_ids(load_tokenizer(checkpoint), Path(text), model.config.vocab_size, limit)
    if min(context, len(ids)) < 2:
        raise BadInput(f"{text} has {len(ids)} tokens and the context is {context}; each must be at least 2")
    context = min(context, len(ids))
    if windows is not None and windows > len(ids) // context:
        raise BadInput(f"{text} has enough text for {len(ids) // context} windows of {context} tokens, not {windows}")
    cut = ids.unfold(0, context, context)[:windows]
    stock = None if base_model is None else stock_model(BaseModel.open(base_model), {})
    if stock is not None and stock.config.vocab_size != model.config.vocab_size:
        raise BadInput(f"{base_model} has another vocabulary than {checkpoint}")

    ours = theirs = kl = same = 0.0
    for done, window in enumerate(cut, 1):
        logits = model(window[None, :-1].to(model.device), use_cache=False).logits[0].cpu()
        ours += _surprise(logits, window[1:])
        if stock is not None:
            expected = stock(window[None, :-1], use_cache=False).logits[0]
            close = agreement(logits, expected)
            theirs, kl, same = theirs + _surprise(expected, window[1:]), kl + close.mean_kl, same + close.top1_agreement
        advance(done / len(cut))
    tokens = cut[:, 1:].numel()
    against = () if stock is None else (math.exp(theirs / tokens), kl / len(cut), same / len(cut))
    return Evaluation(len(cut), context, tokens, math.exp(ours / tokens), *against)
