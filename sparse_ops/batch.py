"""Which sequence each token of a step belongs to, where it stands in it, and what it may see."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from .cache import CachedSequence, KVCache
from .paging import Home, pages_for
from .slots import Slots, Span

Value = Any  # a tensor, or a back end's name for one while it records or exports


def sequence_lengths(starts: Tensor) -> list[int]:
    return [last - first for first, last in pairwise([*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()])]


class Batch(NamedTuple):
    """Activations are [rows, length, width]. A row is one sequence, unless `slots` or `starts` cut them otherwise."""

    positions: Value  # [rows, length]
    mask: Value | None = None  # [sequences, keys], zero at padding; a batch without padding needs none
    slots: Slots | None = None  # without a cache, k and v are all the keys and values, and q is their last tokens
    starts: Tensor | None = None  # without a cache: [rows, length], true at each sequence's first token
    past: Callable[[int, Value, Value], tuple[Value, Value]] | None = None  # adds a foreign cache's to a layer's k, v

    def place(self, q: Tensor, k: Tensor, layer: int, head_dim: int, window: int | None) -> tuple[Slots, Slots, Home]:
        """The slots of k, those of q, and the layer's place in the cache. Without one, they are in a scratch cache."""
        if self.slots is not None:
            return self.slots, self.slots, self.slots.cache.paging.home(layer, window)
        (rows, keys), heads = k.shape[:2], (k.shape[2] // head_dim, head_dim)
        if self.starts is not None:
            counts = {CachedSequence(): length for length in sequence_lengths(self.starts)}
            return (slots := KVCache([None], *heads, k.device).reserve(counts, (0,))), slots, Home(0, 0)
        each = pages_for(keys)
        cache = KVCache([None], *heads, k.device, rows * each)
        pages = [[range(i * each, (i + 1) * each)] for i in range(rows)]
        stored, asked = (Slots(cache, [Span(x.shape[1], keys, own) for own in pages], regular=True) for x in (k, q))
        return stored, asked, Home(0, 0)
