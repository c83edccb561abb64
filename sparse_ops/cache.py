"""The quantised key and value cache: pages that sequences take and give back, laid out as the kernels read them."""

import heapq
import math
import mmap
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, compress
from numbers import Integral

import torch
from torch import Tensor
from torch.nn.functional import pad

from .arithmetic import MAX_KEYS, Quantised
from .errors import BadInput
from .paging import PAGE, SPARE, Home, Paging, count_holes, pages_for
from .slots import Slots, Span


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
    pages: list[list[int]] = field(default_factory=list)  # of each group of layers
    layers: tuple[int, ...] = ()  # those that hold all its tokens
    cache: "KVCache | None" = None
    dropped: int = 0  # its first pages, which the sliding groups no longer hold
    kept_from: int = MAX_KEYS  # a length to which it must still be possible to cut it

    def __copy__(self) -> "CachedSequence":
        return CachedSequence() if self.cache is None else self.cache.fork(self)


class KVCache:
    """Each key and value is quantised once, to int16 and a scale. `Head` in csrc/kernels.h has the layout."""

    def __init__(
        self, windows: Sequence[int | None], kv_heads: int, head_dim: int, device: torch.device | str, pages: int = 0
    ) -> None:
        """`windows` has an entry for each layer."""
        self.head_dim, self.padded_dim, self.kv_heads = head_dim, -(-head_dim // 16) * 16, kv_heads
        self.paging = Paging.of(windows)
        shape = (self.paging.depth, kv_heads, 2)
        self.integers = _zeros((*shape, pages * PAGE * self.padded_dim), torch.int16, device)
        self.scales = _zeros((*shape, pages * PAGE), torch.float32, device)
        self.page_bytes = math.prod(shape) * PAGE * (2 * self.padded_dim + 4)
        self.capacity = pages * PAGE
        self.clear()

    def clear(self) -> None:
        """Frees every page, whoever holds it."""
        self._free = list(range(self.capacity // PAGE))  # a heap, so that a lone sequence's pages follow one another
        self._users: Counter[int] = Counter()

    def holdings(self, sequence: CachedSequence) -> Iterator[tuple[list[int], int]]:
        """Each group's pages, and how many before them it has dropped."""
        return zip(sequence.pages, [sequence.dropped * slides for slides in self.paging.slides], strict=False)

    def enter(self, sequence: CachedSequence) -> None:
        sequence.cache, sequence.pages = self, sequence.pages or [[] for _ in self.paging.slides]

    def fork(self, sequence: CachedSequence) -> CachedSequence:
        """A copy. The two share their pages until one of them writes."""
        self._check_owner(sequence)
        pages = [own[: pages_for(sequence.length) - dropped] for own, dropped in self.holdings(sequence)]
        self._users.update(chain(*pages))
        return replace(sequence, pages=pages)

    def truncate(self, sequence: CachedSequence, length: int | Tensor) -> None:
        self._check_owner(sequence)
        kept = length.tolist() if isinstance(length, Tensor) else length
        if not isinstance(kept, Integral) or not 0 <= (kept := int(kept)) <= sequence.length:
            raise BadInput(f"a sequence of {sequence.length} tokens cannot be cut to {kept}")
        if kept and self.paging.first_page(kept) < sequence.dropped:
            raise BadInput(
                f"a sequence of {sequence.length} tokens cannot be cut to {kept}, since its sliding layers have "
                f"dropped the first {sequence.dropped * PAGE}; copy the cache at that length, or use a DynamicCache"
            )
        for pages, dropped in self.holdings(sequence):
            while len(pages) > max(0, pages_for(kept) - dropped):
                self.release(pages.pop())
        sequence.length = kept
        if not kept:
            sequence.pages, sequence.dropped = [], 0

    def drop(self, sequence: CachedSequence, first_page: int) -> None:
        """Gives back the sliding groups' pages before that one."""
        if (count := first_page - sequence.dropped) > 0:
            for pages in compress(sequence.pages, self.paging.slides):
                for page in pages[:count]:
                    self.release(page)
                del pages[:count]
            sequence.dropped = first_page

    def slide(self, sequence: CachedSequence, length: int, holes: int = 0) -> None:
        """Drops what it would not need at that length, or a little less."""
        self.drop(sequence, self.paging.first_page(min(length - SPARE, sequence.kept_from) - holes))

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

    def reserve(
        self,
        counts: Mapping[CachedSequence, int],
        layers: tuple[int, ...],
        mask: Tensor | None = None,
        most: int = MAX_KEYS,
    ) -> Slots:
        """Makes room in `layers` for so many more tokens of each sequence. `commit` them after the step.

        If the step runs in `parts` of at `most` so many tokens, a sliding group goes round a ring of new pages.
        """
        holes = self._holes(counts, mask)
        ring, needs, spans = self.paging.sliding_pages(most + holes), [], []
        for sequence, count in counts.items():
            self._check(sequence, count, layers)
            self.enter(sequence)
            (last, used), wanted = divmod(sequence.length, PAGE), pages_for(sequence.length + count)
            for (pages, dropped), slides in zip(self.holdings(sequence), self.paging.slides, strict=True):
                shared = last - dropped if used and self.is_shared(pages[last - dropped]) else None
                if (missing := max(0, wanted - dropped - len(pages))) or shared is not None:
                    may_go_round = slides and sequence.kept_from == MAX_KEYS
                    needs.append((pages, shared, missing, min(missing, ring) if may_go_round else missing))
            spans.append(Span(count, sequence.length + count, sequence.pages, sequence.dropped))
        lacking = sum(fresh + (shared is not None) for _, shared, _, fresh in needs)
        self._grow(lacking - len(self._free), len(counts) * len(self.paging.slides))
        for pages, shared, missing, fresh in needs:
            if shared is not None:
                self._copy_page(pages, shared)
            for i in range(missing):
                pages.append(self._take() if i < fresh else self.hold(pages[-fresh]))
        for sequence in counts:
            sequence.layers = layers
        return Slots(self, spans, holes)

    def commit(self, counts: Mapping[CachedSequence, int], slots: Slots, most: int) -> None:
        """The step's last tokens can still be taken back, up to the `most` of a part."""
        for sequence, count in counts.items():
            sequence.length += count
            if self.paging.window:
                self.slide(sequence, sequence.length - min(count, most), slots.holes)

    def _holes(self, sequences: Collection[CachedSequence], mask: Tensor | None) -> int:
        """The sequences of a masked step are all of one length."""
        if mask is None or not 0 < self.paging.window < mask.shape[1] or not (holes := count_holes(mask)):
            return 0
        past, dropped = max(x.length for x in sequences), max(x.dropped for x in sequences)
        if dropped and self.paging.first_page(past - count_holes(mask[:, :past])) < dropped:
            raise BadInput(
                "attention_mask now hides so many earlier tokens that the sliding window reaches those which the "
                "cache has dropped; start with a DynamicCache"
            )
        return holes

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
        self.paging.check_layer(max(layers, default=0))
        if sequence.length and len(set(layers)) < len(layers):
            raise BadInput("two blocks use the same layer of the cache; pass use_cache=False")
        if sequence.length and layers != sequence.layers and not set(layers) <= set(sequence.layers):
            filled = len(sequence.layers)
            raise BadInput(f"the cache was filled by only {filled} of the {len(layers)} blocks that now run")

    def _grow(self, lacking: int, holders: int) -> None:
        """By a quarter at least, so that copying stays linear in the context."""
        if lacking > 0:
            held = self.capacity // PAGE
            self.grow_to(held + max(lacking, held // 4, 2 * holders))

    def grow_to(self, pages: int) -> None:
        if (extra := pages - (held := self.capacity // PAGE)) > 0:
            self.integers = pad(self.integers, (0, extra * PAGE * self.padded_dim))
            self.scales, self.capacity = pad(self.scales, (0, extra * PAGE)), (held + extra) * PAGE
            self._free += range(held, held + extra)

    def _take(self) -> int:
        self._users[page := heapq.heappop(self._free)] = 1
        return page

    @torch.inference_mode()  # in which a tensor can be written, whichever mode made it
    def _copy_page(self, pages: list[int], index: int) -> None:
        if self.is_shared(old := pages[index]):
            self.release(old)
            pages[index] = new = self._take()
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
    def write(self, home: Home, span: Span, k: Quantised, v: Quantised) -> None:
        """Each is [kv_heads, new tokens, dim]."""
        held = span.length - span.skipped(self.paging.slides[home.group])
        slots, places = self._places(span.pages[home.group], held - span.new, held)
        for side, new in enumerate((k, v)):
            self.integers[home.row, :, side][:, places[side]] = new.integers
            self.scales[home.row, :, side][:, slots] = new.scale[..., 0]

    def read(self, home: Home, span: Span) -> list[Quantised]:
        """The keys and the values that a sequence still holds, each [kv_heads, tokens, dim]."""
        held = span.length - span.skipped(self.paging.slides[home.group])
        slots, places = self._places(span.pages[home.group], 0, held)
        integers, scales = self.integers[home.row], self.scales[home.row]
        return [Quantised(integers[:, side][:, places[side]], scales[:, side][:, slots, None]) for side in range(2)]
