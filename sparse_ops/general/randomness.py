"""Random tensors that depend only on a seed and a counter, so that every device gets the same."""

import itertools
import math
import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .. import seeded
from ..errors import BadInput
from . import functions, kernels
from .formulas import Term

CHUNK = 2**18  # draws at a time, so that their temporaries stay in the cache

_draws = (f"0/{count}" for count in itertools.count())


def restart_stream(seed: int) -> None:
    global _draws
    _draws = (f"{seed}/{count}" for count in itertools.count())


def set_determinism(seed: int) -> None:
    """Restarts the stream that `dropout` and an unseeded `stable_randn` draw from.

    It also seeds Python, NumPy and torch, whose numbers then repeat on one machine, but not between machines.
    """
    if not isinstance(seed, int | np.integer):
        raise BadInput(f"the seed is {seed!r}; it must be an integer")
    restart_stream(seed := int(seed))
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed % 2**64)


def _fields(count: int, seed: int | str | None, *shifts: int) -> list[Tensor]:
    """For each shift, those 24 bits of every draw, as float32 integers."""
    seed = next(_draws) if seed is None else seed
    fields = np.empty((len(shifts), count), np.float32)
    for start in range(0, count, CHUNK):
        bits = seeded.random_bits(min(CHUNK, count - start), seed, start)
        for field, shift in zip(fields, shifts, strict=True):
            field[start : start + CHUNK] = (bits >> np.uint64(shift)).astype(np.int32) & (2**24 - 1)
    return list(torch.from_numpy(fields))


def _box_muller(radial: Term, angular: Term) -> Term:
    radius = (functions.log((radial + 0.5) * 2.0**-24) * -2).root()
    angle = ((angular + 0.5) * 2.0**-24 - 0.5) * math.pi  # a half turn's sines are spread as a whole turn's
    return radius * ((angle * angle).polynomial(functions.SIN_TERMS) * angle)


def stable_randn(
    shape: int | Sequence[int], seed: int | str | None = None, device: torch.device | str | None = None
) -> Tensor:
    """Standard normal float32. Element i, in row order, depends only on the seed and on i."""
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if any(size < 0 for size in shape):
        raise BadInput(f"the shape {list(shape)} has a negative size")
    fields = (field.to(device or torch.get_default_device()) for field in _fields(math.prod(shape), seed, 40, 16))
    return kernels.evaluate(_box_muller, *fields).view(shape)


def check_probability(p: float) -> None:
    if not 0 <= p < 1:
        raise BadInput(f"the dropout probability is {p}; it must be at least 0 and below 1")


def keep_mask(like: Tensor, p: float, seed: int | str | None = None) -> Tensor:
    return (_fields(like.numel(), seed, 40)[0] >= round(p * 2**24)).view(like.shape).to(like.device)


def drop(x: Tensor, kept: Tensor, p: float) -> Tensor:
    return torch.where(kept, x * x.new_full((), 1 / (1 - p)), 0.0)


def dropout(x: Tensor, p: float = 0.5, training: bool = True, seed: int | str | None = None) -> Tensor:
    check_probability(p)
    return drop(x, keep_mask(x, p, seed), p) if training and p else x
