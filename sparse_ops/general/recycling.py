"""Memory for large results. The system zeroes each fresh page, which took a fifth of a model's time."""

import math
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..formats.huge_pages import new_block

LEAST = 2**18  # bytes
KEPT = 2**28  # of blocks that no tensor uses

_spare: list[mmap.mmap] = []  # oldest first. A finaliser may run at any moment, so each change is one atomic call.
_runs: list[None] = []  # an entry for each graph that is running


def _trim() -> None:
    sizes = list(map(len, _spare[:]))
    limit = KEPT + (3 * max(sizes, default=0) if _runs else 0)  # attention holds three tensors of its scores' size
    while sum(map(len, _spare[:])) > limit:
        del _spare[:1]


def _keep(block: mmap.mmap) -> None:
    _spare.append(block)
    _trim()


@contextmanager
def running() -> Iterator[None]:
    """Meanwhile even the largest blocks are kept, for the next layer."""
    _runs.append(None)
    try:
        yield
    finally:
        _runs.pop()
        _trim()


def _take(size: int) -> mmap.mmap:
    """The most recent that fits, since it may still be in a cache."""
    for block in _spare[::-1]:
        if size <= len(block) < 2 * size:
            try:
                _spare.remove(block)
            except ValueError:  # another thread has it
                continue
            return block
    return new_block(size)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    if (size := math.prod(shape) * like.itemsize) < LEAST or not like.is_cpu:
        return like.new_empty(tuple(shape))
    holder = np.frombuffer(block := _take(size), np.uint8, size)
    weakref.finalize(holder, _keep, block).atexit = False
    return like.new_empty(0).set_(torch.from_numpy(holder).untyped_storage()).resize_(tuple(shape))
