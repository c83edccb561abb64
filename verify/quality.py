"""How close the exact model is to stock float32 transformers. This is ordinary floating point."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from ..convert.base import BaseModel
from ..convert.config import linear_shapes
from ..convert.legacy import Source, read_factors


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


@torch.no_grad()
def stock_model(base: BaseModel, factors: dict[str, Source]) -> Any:
    """Loaded by transformers itself, with `a @ b` as each factorised weight."""
    model = AutoModelForCausalLM.from_pretrained(str(base.folder), dtype=torch.float32, trust_remote_code=False)
    shapes = linear_shapes(base.config)
    for name, path in factors.items():
        a, b = read_factors(path, *shapes[name]).dense()
        model.get_parameter(f"{name}.weight").data = a @ b
    return model.requires_grad_(False)
