"""The quantised key and value cache: pages that sequences take and give back, laid out as the kernels read them."""

import heapq
import math
import mmap
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .arithmetic import MAX_KEYS, Quantised
from .errors import BadInput

PAGE = 32  # slots; a slot holds one token's keys and values
HEADER = 3  # columns of `Slots.table` before the pages


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """On a CPU, a large cache takes its memory only as it fills."""
    if (size := math.prod(shape) * dtype.itemsize) < 2**24 or torch.device(device).type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise BadInput(f"this machine has no room for a cache of {size / 1e9:,.0f} GB") from error
    with suppress(AttributeError, OSError):  # one token touches every head's part, which would bring all of it in
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@dataclass(eq=False)
class CachedSequence:
    """A new one joins a cache at its first step, and leaves it when it is truncated to 0."""

    length: int = 0
    pages: list[int] = field(default_factory=list)
    layers: tuple[int, ...] = ()  # those that hold all its tokens
    cache: "KVCache | None" = None

    def __copy__(self) -> "CachedSequence":
        return CachedSequence() if self.cache is None else self.cache.fork(self)


class Span(NamedTuple):
    """A sequence's part in one step."""

    new: int  # its last tokens, which the step holds
    length: int  # with them
    pages: Sequence[int]


class KVCache:
    """Each key and value is quantised once, to int16 and a scale. `Head` in csrc/kernels.h has the layout."""

    def __init__(self, layers: int, kv_heads: int, head_dim: int, device: torch.device | str, pages: int = 0) -> None:
        self.head_dim, self.padded_dim, self.kv_heads = head_dim, -(-head_dim // 16) * 16, kv_heads
        shape = (layers, kv_heads, 2)
        self.integers = _zeros((*shape, pages * PAGE * self.padded_dim), torch.int16, device)
        self.scales = _zeros((*shape, pages * PAGE), torch.float32, device)
        self.page_bytes = math.prod(shape) * PAGE * (2 * self.padded_dim + 4)
        self.capacity = pages * PAGE
        self.clear()

    def clear(self) -> None:
        """Frees every page, whoever holds it."""
        self._free = list(range(self.capacity // PAGE))  # a heap, so that a lone sequence's pages follow one another
        self._users: Counter[int] = Counter()

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        """A copy. The two share their pages until one of them writes."""
        self._check_owner(sequence)
        self._users.update(pages := sequence.pages[: pages_for(sequence.length)])
        return replace(sequence, pages=pages)

    def truncate(self, sequence: CachedSequence, length: int | Tensor) -> None:
        self._check_owner(sequence)
        kept = length.tolist() if isinstance(length, Tensor) else length
        if not isinstance(kept, Integral) or not 0 <= int(kept) <= sequence.length:
            raise BadInput(f"a sequence of {sequence.length} tokens cannot be cut to {kept}")
        sequence.length = int(kept)
        while len(sequence.pages) > pages_for(sequence.length):
            self.release(sequence.pages.pop())

    @property
    def pages_in_use(self) -> int:
        return self.capacity // PAGE - len(self._free)

    def hold(self, page: int) -> int:
        """One more user of a page that has one already."""
        self._users[page] += 1
        return page

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            heapq.heappush(self._free, page)

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def reserve(self, counts: Mapping[CachedSequence, int], layers: tuple[int, ...]) -> "Slots":
        """Makes room in `layers` for so many more tokens of each sequence. Add to the lengths after the step."""
        spans, lacking = [], {}
        for sequence, count in counts.items():
            self._check(sequence, count, layers)
            (last, used), pages = divmod(sequence.length, PAGE), sequence.pages
            is_shared = used > 0 and self.is_shared(pages[last])
            if (missing := max(0, pages_for(sequence.length + count) - len(pages))) or is_shared:
                lacking[sequence] = missing, is_shared
            spans.append(Span(count, sequence.length + count, pages))
        self._grow(sum(map(sum, lacking.values())) - len(self._free), len(counts))
        for sequence, (missing, is_shared) in lacking.items():
            if is_shared:
                self._copy_page(sequence, sequence.length // PAGE)
            sequence.pages += [self._take() for _ in range(missing)]
        for sequence in counts:
            sequence.layers, sequence.cache = layers, self
        return Slots(self, spans)

    def check_heads(self, kv_heads: int, head_dim: int) -> None:
        if (self.kv_heads, self.head_dim) != (kv_heads, head_dim):
            raise BadInput("the cache was made by a model of another shape")

    def _check_owner(self, sequence: CachedSequence) -> None:
        if sequence.pages and sequence.cache is not self:
            raise BadInput("a sequence belongs to another cache")

    def _check(self, sequence: CachedSequence, count: int, layers: tuple[int, ...]) -> None:
        """A step may run fewer layers than the last, if it exits early, but never more."""
        if (needed := sequence.length + count) > MAX_KEYS:
            raise BadInput(f"{needed} tokens are more than the limit of {MAX_KEYS}")
        self._check_owner(sequence)
        if max(layers, default=0) >= self.scales.shape[0]:
            raise BadInput(f"the cache has {len(self.scales)} layers, but the model uses layer {max(layers)}")
        if sequence.length and len(set(layers)) < len(layers):
            raise BadInput("two blocks use the same layer of the cache; pass use_cache=False")
        if sequence.length and layers != sequence.layers and not set(layers) <= set(sequence.layers):
            filled = len(sequence.layers)
            raise BadInput(f"the cache was filled by only {filled} of the {len(layers)} blocks that now run")

    def _grow(self, lacking: int, sequences: int) -> None:
        """By a quarter at least, so that copying stays linear in the context."""
        if lacking > 0:
            held = self.capacity // PAGE
            self.grow_to(held + max(lacking, held // 4, 2 * sequences))

    def grow_to(self, pages: int) -> None:
        if (extra := pages - (held := self.capacity // PAGE)) > 0:
            self.integers = pad(self.integers, (0, extra * PAGE * self.padded_dim))
            self.scales, self.capacity = pad(self.scales, (0, extra * PAGE)), (held + extra) * PAGE
            self._free += range(held, held + extra)

    def _take(self) -> int:
        self._users[page := heapq.heappop(self._free)] = 1
        return page

    @torch.inference_mode()  # in which a tensor can be written, whichever mode made it
    def _copy_page(self, sequence: CachedSequence, index: int) -> None:
        if self.is_shared(old := sequence.pages[index]):
            self.release(old)
            sequence.pages[index] = new = self._take()
            for stored in (self.integers, self.scales):
                by_page = stored.unflatten(3, (self.capacity // PAGE, -1))
                by_page[:, :, :, new] = by_page[:, :, :, old]

    def _places(self, pages: Sequence[int], first: int, last: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The slots of a sequence's tokens, and where [token, dim] lies in a head's keys and in its values."""
        token, dim = (torch.arange(*x, device=self.scales.device) for x in ((first, last), (self.head_dim,)))
        page, within = token.new_tensor(pages)[token // PAGE, None], token[:, None] % PAGE
        keys = (page * self.padded_dim + dim // 2 * 2) * PAGE + within * 2 + dim % 2
        slots = page * PAGE + within
        return slots[:, 0], (keys, (slots // 2 * self.padded_dim + dim) * 2 + slots % 2)

    @torch.inference_mode()
    def write(self, layer: int, span: Span, k: Quantised, v: Quantised) -> None:
        """Each is [kv_heads, new tokens, dim]."""
        slots, places = self._places(span.pages, span.length - span.new, span.length)
        for side, new in enumerate((k, v)):
            self.integers[layer, :, side][:, places[side]] = new.integers
            self.scales[layer, :, side][:, slots] = new.scale[..., 0]

    def read(self, layer: int, pages: Sequence[int], length: int) -> list[Quantised]:
        """A sequence's keys and its values, each [kv_heads, length, dim]."""
        slots, places = self._places(pages, 0, length)
        integers, scales = self.integers[layer], self.scales[layer]
        return [Quantised(integers[:, side][:, places[side]], scales[:, side][:, slots, None]) for side in range(2)]


@dataclass(frozen=True)
class Slots:
    """Where in a cache a step's tokens go. They come sequence by sequence."""

    cache: KVCache
    spans: list[Span]
    regular: bool = False  # the spans are alike, and take the cache's pages in turn

    @cached_property
    def keys(self) -> int:
        return max(span.length for span in self.spans)

    @cached_property
    def table(self) -> array:
        """int64, with a row for each sequence: its first token in the step, `new`, `length`, and its pages."""
        rows, first, width = array("q"), 0, pages_for(self.keys)
        for new, length, pages in self.spans:
            rows.extend((first, new, length, *pages[:width], *[0] * (width - len(pages))))
            first += new
        return rows

    def parts(self, most: int) -> Iterator[tuple[slice, slice, "Slots"]]:
        """Steps of at most so many tokens that do the same in turn. Each has its tokens and its sequences."""
        spans: list[Span] = []
        start = end = 0
        for index, (left, length, pages) in enumerate(self.spans):
            while left:
                taken = min(left, start + most - end)
                left, end = left - taken, end + taken
                spans.append(Span(taken, length - left, pages))
                if end == start + most or (not left and index == len(self.spans) - 1):
                    yield slice(start, end), slice(index + 1 - len(spans), index + 1), Slots(self.cache, spans)
                    spans, start = [], end
