"""The exact sampler inside transformers' `generate`."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ...sparse_ops import BadInput, Sampler


class SamplerProcessor(LogitsProcessor):
    """Leaves each row only the sampler's token. It is given the prompts, to know where the new tokens start."""

    def __init__(self, sampler: Sampler, input_ids: Tensor, attention_mask: Tensor | None = None) -> None:
        self.sampler, self.prompts = sampler, input_ids.cpu().clone()
        self.real = (torch.ones_like(input_ids) if attention_mask is None else attention_mask).bool().cpu()

    def __call__(self, input_ids: Tensor, scores: Any) -> Any:
        if not torch.equal(input_ids[:, : (length := self.prompts.shape[1])].cpu(), self.prompts):
            raise BadInput("the sampler was made for other prompts; beams and copies cannot be used either")
        chosen = torch.full_like(scores, -torch.inf)
        for row, (ids, real) in enumerate(zip(input_ids.cpu(), self.real, strict=True)):
            tokens = ids[:length][real].tolist() + ids[length:].tolist()
            chosen[row, self.sampler(scores[row].detach().float(), len(ids) - length, tokens)] = 0
        return chosen
