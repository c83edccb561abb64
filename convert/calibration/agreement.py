"""How close a model's logits are to those of stock float32 transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ...sparse_ops.batch import Batch
from ..hf.streaming import stream_model
from .blocks import FloatModel
from .gradients import HEAD_TOKENS


@dataclass(frozen=True)
class Agreement:
    tokens: int
    mean_kl: float  # in nats, of ours from stock
    top1_agreement: float


def agreement(ours: Tensor, stock: Tensor) -> Agreement:
    """From logits [..., vocabulary]."""
    ours, stock = ours.flatten(0, -2), stock.flatten(0, -2)
    total = 0.0
    for our_part, stock_part in zip(ours.split(64), stock.split(64), strict=True):
        q, p = our_part.double().log_softmax(1), stock_part.double().log_softmax(1)
        total += float((p.exp() * (p - q)).sum())
    return Agreement(len(ours), total / len(ours), float((ours.argmax(1) == stock.argmax(1)).double().mean()))


def together(parts: Sequence[Agreement]) -> Agreement:
    tokens = sum(x.tokens for x in parts)
    kl, same = sum(x.mean_kl * x.tokens for x in parts), sum(x.top1_agreement * x.tokens for x in parts)
    return Agreement(tokens, kl / tokens, same / tokens)


@torch.no_grad()
def judge(checkpoint: Path, model: FloatModel, ids: Tensor) -> Agreement:
    """Neither model is ever held whole."""
    stream, ours, head = model.hidden(ids), stream_model(checkpoint), model.head()
    hidden = ours.model(ids, Batch(torch.arange(ids.shape[1]).expand(ids.shape)))
    pairs = zip(*(x.flatten(0, 1).split(HEAD_TOKENS) for x in (hidden, torch.cat(stream))), strict=True)
    return together([agreement(ours.model.logits(ours.lm_head, x), head(y).cpu()) for x, y in pairs])
