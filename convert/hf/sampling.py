"""The exact sampler inside transformers' `generate`."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ...sparse_ops import BadInput, Sampler


class SamplerProcessor(LogitsProcessor):
    """Leaves each row only the sampler's token. `attention_mask` is the prompts', and shows where new tokens start."""

    def __init__(self, sampler: Sampler, attention_mask: Tensor) -> None:
        self.sampler, self.real = sampler, attention_mask.bool().cpu()

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        rows, length = self.real.shape
        if len(input_ids) != rows or input_ids.shape[1] < length:
            raise BadInput("the sampler's attention_mask is not that of these prompts; beams and copies cannot be used")
        chosen = torch.full_like(scores, -torch.inf)
        for row, (ids, real) in enumerate(zip(input_ids.cpu(), self.real, strict=True)):
            tokens = ids[:length][real].tolist() + ids[length:].tolist()
            chosen[row, self.sampler(scores[row].detach().float(), len(ids) - length, tokens)] = 0
        return chosen
