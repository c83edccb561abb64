"""Sampling in the exact arithmetic: one seed gives one text on any machine."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_HALF_EVEN, Context
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import arithmetic, seeded
from ..errors import BadInput

WEIGHTLESS = -22.0  # exp of anything less, times 2^30, rounds to 0
RANGES = {
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


def _check_range(name: str, value: Any, least: float, most: float) -> None:
    if not isinstance(value, int | float) or not least <= value <= most:
        raise BadInput(f"{name} is {value!r}; it must be a number from {least} to {most}")


def _best(logits: np.ndarray) -> int:
    if not math.isfinite(logits[best := int(logits.argmax())]):
        raise BadInput("the model's logits are not finite")
    return best


def _weights(exponents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens whose weight is not 0, and those weights."""
    tokens = np.flatnonzero(exponents > WEIGHTLESS)
    chances = arithmetic.exp(torch.from_numpy(exponents[tokens])).numpy()
    weights = np.rint(chances * np.float32(arithmetic.FIXED_ONE)).astype(np.int64)
    return tokens[weights > 0], weights[weights > 0]


def log_probabilities(logits: Tensor) -> np.ndarray:
    """float32 [vocabulary]. The one logarithm is taken in decimal, so that no machine's `log` has a say."""
    values = logits.cpu().numpy()
    exponents = values - values[_best(values)]
    total = int(_weights(exponents)[1].sum()) / arithmetic.FIXED_ONE
    digits = Context(prec=20, rounding=ROUND_HALF_EVEN)
    return exponents - np.float32(float(digits.ln(digits.create_decimal_from_float(total))))


def likeliest(values: np.ndarray, count: int) -> list[int]:
    """By falling value, and then by rising id."""
    if not count:
        return []
    count = min(count, len(values))
    tokens = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return tokens[np.argsort(-values[tokens], kind="stable")[:count]].tolist()


@dataclass(frozen=True)
class Sampler:
    """A temperature of 0 takes the first of the most likely tokens. A `top_k` of 0 keeps them all."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on the prompt's tokens and the new ones
    presence_penalty: float = 0.0  # this and the next, on the new ones only
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # which a receipt could not hold
                object.__setattr__(self, name, value.item())
        if self.temperature != 0 and not 1e-6 <= self.temperature <= 1e6:
            raise BadInput(f"the temperature is {self.temperature}; it must be 0, or between 1e-6 and 1e6")
        if type(self.top_k) is not int or self.top_k < 0:
            raise BadInput(f"top_k is {self.top_k}; it must be a whole number, 0 or more")
        if not 0 < self.top_p <= 1:
            raise BadInput(f"top_p is {self.top_p}; it must be above 0 and at most 1")
        for name, ends in RANGES.items():
            _check_range(name, getattr(self, name), *ends)
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))
        for token, bias in self.logit_bias.items():
            if type(token) is not int or token < 0:
                raise BadInput(f"logit_bias has the key {token!r}, which is not a token id")
            _check_range(f"the logit_bias of token {token}", bias, -100, 100)

    def check_vocabulary(self, size: int) -> None:
        if (last := max(self.logit_bias, default=0)) >= size:
            raise BadInput(f"logit_bias has the token {last}, which is outside the vocabulary of {size}")

    def adjusted(self, logits: Tensor, step: int, tokens: Sequence[int] | None) -> np.ndarray:
        """With the biases and the penalties."""
        values = logits.cpu().numpy()
        penalises = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        if penalises or self.logit_bias:
            self.check_vocabulary(len(values))
            values = values.copy()
            values[list(self.logit_bias)] += np.array(list(self.logit_bias.values()), np.float32)
        if penalises:
            if tokens is None or len(tokens) < step:
                raise BadInput("a penalty needs the tokens so far")
            if self.repetition_penalty != 1:
                seen, factor = np.array(tokens, np.int64), np.float32(self.repetition_penalty)
                values[seen] = np.where(values[seen] < 0, values[seen] * factor, values[seen] / factor)
            new, counts = np.unique(np.array(tokens[len(tokens) - step :], np.int64), return_counts=True)
            each, once = np.float32(self.frequency_penalty), np.float32(self.presence_penalty)
            values[new] -= counts.astype(np.float32) * each + once
        return values

    def __call__(
        self, logits: Tensor, step: int, tokens: Sequence[int] | None = None, allowed: np.ndarray | None = None
    ) -> int:
        """The `step`th new token, counted from 0, from float32 logits [vocabulary].

        Penalties need the `tokens` so far, the prompt's included. `allowed` is a mask over the vocabulary.
        """
        values = self.adjusted(logits, step, tokens)
        if allowed is not None:
            values = np.where(allowed, values, np.float32(-np.inf))
        best = _best(values)
        if self.temperature == 0:
            return best
        ids, weights = _weights((values - values[best]) / np.float32(self.temperature))
        if self.top_k or self.top_p < 1:
            keys = ids - weights * len(values)  # they sort by falling weight, then by rising id
            if 0 < self.top_k < len(keys):
                keys = np.partition(keys, self.top_k)[: self.top_k]
            falling, ids = np.divmod(np.sort(keys), len(values))
            running = (-falling).cumsum()
            weights = -falling[: running.searchsorted(math.ceil(self.top_p * int(running[-1]))) + 1]
        if self.min_p:
            weights = weights * (weights >= math.ceil(self.min_p * arithmetic.FIXED_ONE))
        running = weights.cumsum()
        draw = int(seeded.random_bits(1, self.seed, start=step)[0]) * int(running[-1]) >> 64
        return int(ids[running.searchsorted(draw, side="right")])
