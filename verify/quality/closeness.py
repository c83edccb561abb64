"""How close the exact model is to stock float32 transformers, which runs in ordinary floating point."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from ...convert.sources.base import HEAD, BaseModel
from ...convert.sources.stock import runnable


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
def stock_model(base: BaseModel) -> Any:
    """Built by transformers from the base model's own config, with `a @ b` as each factorised weight.

    We read the weights: given a file whose names it does not know, transformers would start at random.
    """
    config, weights = runnable(base.stock_config), {}
    config.tie_word_embeddings = base.config.tie_word_embeddings
    for name, shape in base.architecture.tensor_shapes().items():
        if len(shape) == 1:
            weights[name] = base.weight(name, *shape).float()
        elif name != HEAD or not config.tie_word_embeddings:
            weights[name] = base.dense(name.removesuffix(".weight"), *shape)
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, attn_implementation="sdpa"
    )
    return model.requires_grad_(False)
