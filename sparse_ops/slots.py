"""Where in a cache a step's tokens go, as the kernels are told."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .paging import PAGE, pages_for

HEADER = 4  # columns of `Slots.table` before the pages


class Span(NamedTuple):
    """A sequence's part in one step."""

    new: int  # its last tokens, which the step holds
    length: int  # with them
    pages: Sequence[Sequence[int]]  # of each group of layers
    dropped: int = 0  # pages that come before those of a sliding group

    def skipped(self, slides: bool) -> int:
        """Tokens before a group's first page."""
        return self.dropped * PAGE * slides


@dataclass(frozen=True)
class Slots:
    """The tokens come sequence by sequence."""

    cache: Any  # a `KVCache`
    spans: list[Span]
    holes: int = 0  # see `count_holes`
    regular: bool = False  # the spans are alike, and take the cache's pages in turn

    @cached_property
    def keys(self) -> int:
        return max(span.length for span in self.spans)

    @cached_property
    def held(self) -> int:
        """The most tokens that a group's pages hold."""
        all_slide = all(self.cache.paging.slides)
        return max(span.length - span.skipped(True) for span in self.spans) if all_slide else self.keys

    @cached_property
    def table(self) -> array:
        """int64, with a row for each group and sequence.

        A row has the sequence's first token in the step, `new`, the tokens that are held and skipped, and its pages.
        """
        rows, width = array("q"), pages_for(self.held)
        for group, slides in enumerate(self.cache.paging.slides):
            first = 0
            for span in self.spans:
                pages, skipped = span.pages[group][:width], span.skipped(slides)
                rows.extend((first, span.new, span.length - skipped, skipped, *pages))
                rows.frombytes(bytes(rows.itemsize * (width - len(pages))))
                first += span.new
        return rows

    def _part(self, span: Span, new: int, length: int) -> Span:
        """Without the pages that its window has left."""
        paging = self.cache.paging
        passed = max(0, paging.first_page(length - new - self.holes) - span.dropped)
        cuts = (slice(passed * x, pages_for(length) - span.dropped * x) for x in paging.slides)
        return Span(new, length, [own[cut] for own, cut in zip(span.pages, cuts, strict=True)], span.dropped + passed)

    def parts(self, most: int) -> Iterator[tuple[slice, slice, "Slots"]]:
        """Steps of at most so many tokens that do the same in turn. Each has its tokens and its sequences."""
        spans: list[Span] = []
        start = end = 0
        for index, span in enumerate(self.spans):
            left = span.new
            while left:
                taken = min(left, start + most - end)
                left, end = left - taken, end + taken
                spans.append(self._part(span, taken, span.length - left))
                if end == start + most or (not left and index == len(self.spans) - 1):
                    yield slice(start, end), slice(index + 1 - len(spans), index + 1), Slots(self.cache, spans)
                    spans, start = [], end
