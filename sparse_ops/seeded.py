"""Random numbers that are the same on every machine, which torch's are not."""

import hashlib
import math

import numpy as np
import torch
from torch import Tensor


def random_bits(count: int, seed: int | str, start: int = 0) -> np.ndarray:
    """uint64 draws `start` to `start + count` of SplitMix64, whose state is the head of the seed's SHA-256."""
    state = np.uint64(int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8], "big"))
    z = state + np.arange(start + 1, start + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def integers(shape: tuple[int, ...], below: int, seed: int | str) -> Tensor:
    return torch.from_numpy((random_bits(math.prod(shape), seed) % np.uint64(below)).astype(np.int64)).view(shape)


def uniform(shape: tuple[int, ...], seed: int | str, density: float = 1.0) -> Tensor:
    """float32 in [-1, 1); each entry is kept with probability `density`, and is otherwise zero."""
    bits = integers(shape, 2**48, seed)
    values = ((bits >> 24) - 2**23).float() * 2.0**-23
    return torch.where(bits % 2**24 < round(density * 2**24), values, 0.0)
