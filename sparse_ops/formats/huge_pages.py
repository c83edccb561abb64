"""Memory for weights, in pages of 2 MB where the system grants them.

A decoding step reads every weight once. In pages of 4 kB, looking up their addresses takes a seventh of its time.
"""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

LEAST = 2**16  # bytes; a smaller tensor gains nothing, and would keep a whole block alive
BLOCK = 2**26  # that tensors share, since most are smaller than a page. It is freed with the last of them.
LINE = 64


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.block: Callable[[], mmap.mmap | None] = lambda: None
        self.used = 0

    def take(self, size: int) -> tuple[mmap.mmap, int]:
        """A block, and the place in it of `size` bytes that were never used."""
        if size > BLOCK // 4:
            return new_block(size), 0
        if (block := self.block()) is None or self.used + size > BLOCK:
            block = new_block(BLOCK)
            self.block, self.used = weakref.ref(block), 0
        first, self.used = self.used, self.used + size + -size % LINE
        return block, first


def new_block(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without them
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


_blocks = _Blocks()


def zeros(count: int, like: Tensor) -> Tensor:
    if not like.is_cpu or (size := count * like.element_size()) < LEAST:
        return like.new_zeros(count)
    block, first = _blocks.take(size)
    return torch.frombuffer(block, dtype=like.dtype, count=count, offset=first)


def trim_heap() -> None:
    """Gives freed memory back. glibc keeps it, and fits few later tensors into the holes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
