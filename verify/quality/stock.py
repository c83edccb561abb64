"""A base model in stock float32 transformers, which runs in ordinary floating point."""

from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from ...convert.sources.base import HEAD, BaseModel
from ...convert.sources.experts import as_held
from ...convert.sources.stock import attention_for, runnable


@torch.no_grad()
def stock_model(base: BaseModel) -> Any:
    """Built by transformers from the base model's own config, with `a @ b` as each factorised weight.

    We read the weights: given a file whose names it does not know, transformers would start at random.
    """
    config, weights = runnable(base.fixed_config), {}
    config.tie_word_embeddings = base.config.tie_word_embeddings
    for name, shape in base.architecture.tensor_shapes().items():
        if len(shape) == 1:
            weights[name] = base.weight(name, *shape).float()
        elif name != HEAD or not config.tie_word_embeddings:
            weights[name] = base.dense(name.removesuffix(".weight"), *shape)
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    code = {"attn_implementation": attention_for(base.architecture), "experts_implementation": "eager"}
    weights = as_held(weights, base.architecture)
    model = kind.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32, **code)
    return model.requires_grad_(False)
