"""Sampling in the exact arithmetic: one seed gives one text on any machine."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from .. import arithmetic, seeded
from ..errors import BadInput


@dataclass(frozen=True)
class Sampler:
    """A temperature of 0 takes the first of the most likely tokens. A `top_k` of 0 keeps them all."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.temperature != 0 and not 1e-6 <= self.temperature <= 1e6:
            raise BadInput(f"the temperature is {self.temperature}; it must be 0, or between 1e-6 and 1e6")
        if type(self.top_k) is not int or self.top_k < 0:
            raise BadInput(f"top_k is {self.top_k}; it must be a whole number, 0 or more")
        if not 0 < self.top_p <= 1:
            raise BadInput(f"top_p is {self.top_p}; it must be above 0 and at most 1")

    def __call__(self, logits: Tensor, step: int) -> int:
        """The `step`th new token, counted from 0, from float32 logits [vocabulary]."""
        logits = logits.cpu()
        best = int(logits.numpy().argmax())
        if not math.isfinite(top := float(logits[best])):
            raise BadInput("the model's logits are not finite")
        if self.temperature == 0:
            return best
        chances = arithmetic.exp(arithmetic.divide(logits - top, self.temperature))
        weights = (chances * arithmetic.FIXED_ONE).round().long().numpy()
        tokens = weights.nonzero()[0]
        if self.top_k or self.top_p < 1:
            # One key sorts by falling weight, then by rising id.
            tokens = np.sort(tokens - weights[tokens] * len(weights))[: self.top_k or None] % len(weights)
        running = weights[tokens].cumsum()
        total = int(running[running.searchsorted(math.ceil(self.top_p * int(running[-1])))])
        draw = int(seeded.random_bits(1, self.seed, start=step)[0]) * total >> 64
        return int(tokens[running.searchsorted(draw, side="right")])
