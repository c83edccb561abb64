"""Perplexity on a text, and agreement with the model that a checkpoint was made from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...convert.calibration.agreement import agreement
from ...convert.checkpoint.layout import check_context
from ...convert.hf import load_model
from ...convert.hub import load_tokenizer
from ...convert.sources import open_source
from ...convert.text.documents import file_ids
from ...sparse_ops import BadInput
from ...sparse_ops.arithmetic import MAX_KEYS
from ...sparse_ops.errors import about
from ...sparse_ops.general import layers
from ...sparse_ops.general.kernels import check_subnormals
from .stock import stock_model

ROWS = 64  # of logits at a time, which bounds the memory that a loss takes


@dataclass(frozen=True)
class Evaluation:
    windows: int
    context: int
    tokens: int  # that were predicted: all but the first of each window
    perplexity: float
    base_perplexity: float | None = None
    mean_kl: float | None = None
    top1_agreement: float | None = None
    loss: float | None = None  # the mean, in nats; it is finite even where the perplexity is not
    base_loss: float | None = None


def _surprise(logits: Tensor, following: Tensor) -> float:
    """The sum of the tokens' losses, with the same bits on every machine."""
    parts = zip(logits.split(ROWS), following[:, None].split(ROWS), strict=True)
    return -math.fsum(x for part, wanted in parts for x in layers.log_softmax(part).gather(1, wanted)[:, 0].tolist())


def _perplexity(loss: float) -> float:
    """In decimal, so that no machine's `exp` has a say. It is infinite from a loss of 710."""
    return float(Decimal(loss).exp(Context(prec=40, traps=[])))


def text_windows(checkpoint: str | Path, config: Any, text: Path, context: int, windows: int | None) -> Tensor:
    """[windows, context]. A shorter text is one window."""
    if context < 2:
        raise BadInput(f"the context is {context}; it must be at least 2")
    if windows is not None and windows < 1:
        raise BadInput(f"the number of windows is {windows}; it must be at least 1")
    # Only a text that turns out to be short can make a context past the limit acceptable.
    limit = MAX_KEYS + 2 if context > MAX_KEYS + 1 else windows and windows * context
    ids = file_ids(load_tokenizer(checkpoint), text, config.vocab_size, limit)
    if len(ids) < 2:
        raise BadInput(f"{text} has {len(ids)} tokens; there must be at least 2")
    with about(f"--context {context}"):
        check_context(config, (context := min(context, len(ids))) - 1)
    if windows is not None and windows > len(ids) // context:
        raise BadInput(f"{text} has enough text for {len(ids) // context} windows of {context} tokens, not {windows}")
    return ids.unfold(0, context, context)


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
    """The text's tokens are cut into windows that do not overlap. Our own figures repeat bit for bit."""
    check_subnormals()
    model = load_model(checkpoint, device)
    cut = text_windows(checkpoint, model.config, Path(text), context, windows)
    base = None if base_model is None else open_source(base_model).like(model.config)
    if base is not None:
        base.check_vocabulary(checkpoint, model.config.vocab_size)
    stock = None if base is None else stock_model(base)

    ours = theirs = kl = same = 0.0
    for done, window in enumerate(cut, 1):
        logits = model.logits(window[None, :-1])[0].cpu()
        ours += _surprise(logits, window[1:])
        if stock is not None:
            expected = stock(window[None, :-1], use_cache=False).logits[0]
            close = agreement(logits, expected)
            theirs, kl, same = theirs + _surprise(expected, window[1:]), kl + close.mean_kl, same + close.top1_agreement
        advance(done / len(cut))
    tokens = cut[:, 1:].numel()
    result = Evaluation(len(cut), cut.shape[1], tokens, _perplexity(ours / tokens), loss=ours / tokens)
    if stock is None:
        return result
    return replace(
        result,
        base_perplexity=_perplexity(theirs / tokens),
        base_loss=theirs / tokens,
        mean_kl=kl / len(cut),
        top1_agreement=same / len(cut),
    )
