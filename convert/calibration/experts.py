"""A block's experts in float32, as layers that can be watched and fitted, and the tokens that each is fitted on."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from ...sparse_ops.arithmetic import Curve
from ...sparse_ops.model.architecture import STACKS
from .floats import product

EXPERT_STAGES = STACKS[:2], STACKS[2:]  # layers that share an input


class FloatStack(nn.Module):
    """One expert's rows after another's."""

    def __init__(self, count: int, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.count, self.weight, self.bias = count, nn.Parameter(weight, requires_grad=False), bias

    def rows(self, expert: int) -> Tensor:
        return self.weight.chunk(self.count)[expert]

    def one(self, x: Tensor, expert: int) -> Tensor:
        y = product(x, self.rows(expert))
        return y if self.bias is None else y + self.bias.chunk(self.count)[expert]

    def forward(self, x: Tensor, numbers: Tensor) -> Tensor:
        """Each of the inputs [pairs, n] goes through its own expert."""
        order = numbers.argsort(stable=True)
        parts = x[order].split(numbers.bincount().tolist())
        return torch.cat([self.one(part, expert) for expert, part in enumerate(parts) if len(part)])[order.argsort()]


class FloatExperts(nn.Module):
    """It stands in for transformers' own, beside their router."""

    numbers: Tensor  # of the last call, for each pair of a token and one of its choices

    def __init__(self, curve: Curve | None, gate_proj: FloatStack, up_proj: FloatStack, down_proj: FloatStack) -> None:
        super().__init__()
        self.curve, self.gate_proj, self.up_proj, self.down_proj = curve, gate_proj, up_proj, down_proj

    def twin(self) -> "FloatExperts":
        """On the same memory. It keeps these weights when others are put in their place."""
        stacks = (self.gate_proj, self.up_proj, self.down_proj)
        return FloatExperts(self.curve, *(FloatStack(x.count, x.weight.data, x.bias) for x in stacks))

    def _gated(self, x: Tensor, up: Tensor) -> Tensor:
        slope, cubic, limit, shift = self.curve or Curve(1.0)
        x = x.clamp(max=limit)
        return x * torch.sigmoid((x * x * cubic + slope) * x) * (up.clamp(-limit, limit) + shift)

    def hidden(self, x: Tensor, expert: int) -> Tensor:
        return self._gated(self.gate_proj.one(x, expert), self.up_proj.one(x, expert))

    def forward(self, x: Tensor, numbers: Tensor, shares: Tensor) -> Tensor:
        x, self.numbers = x.repeat_interleave(numbers.shape[1], 0), numbers.flatten()
        hidden = self._gated(self.gate_proj(x, self.numbers), self.up_proj(x, self.numbers))
        return (self.down_proj(hidden, self.numbers).unflatten(0, numbers.shape) * shares[..., None]).sum(1)


@dataclass(frozen=True)
class Routed:
    """This rank's tokens [tokens, width] at a mixture's input, in the fitted model and in the dense one."""

    ours: Tensor
    dense: Tensor
    picks: list[Tensor]  # each expert's tokens

    @classmethod
    def of(cls, router: nn.Module, ours: Tensor, dense: Tensor) -> Self:
        """An expert that gets fewer tokens than the average, or none, also takes those that most nearly chose it."""
        logits, _, numbers = router(ours)
        margins = (logits - logits.gather(1, numbers).amin(1, keepdim=True)).T
        counts = (margins >= 0).sum(1).clamp(min=-(-numbers.numel() // len(margins)))
        return cls(ours, dense, [x.topk(count).indices for x, count in zip(margins, counts.tolist(), strict=True)])

    def inputs(self, layer: str, expert: int, ours: FloatExperts, dense: FloatExperts) -> tuple[Tensor, Tensor]:
        """Of one expert's part in that layer, in the two models."""
        pair = self.ours[self.picks[expert]], self.dense[self.picks[expert]]
        return (ours.hidden(pair[0], expert), dense.hidden(pair[1], expert)) if layer == STACKS[2] else pair
