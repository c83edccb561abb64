"""A model's cache within a budget of pages. Full pages outlive their sequence, for the next that starts alike."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from torch import Tensor

from ..cache import CachedSequence
from ..paging import PAGE, pages_for
from .model import Model


@dataclass(eq=False)
class Track(CachedSequence):
    owner: str = ""  # only tracks of one owner share pages
    keys: list[bytes] = field(default_factory=list)  # for each full page, a digest of all the tokens up to its end
    offered: int = 0  # pages that others can find
    withdrawn: int = 0  # past the prompt, a sliding group's pages are on offer only from here

    def key(self, tokens: Sequence[int], page: int) -> bytes:
        for index in range(len(self.keys), page + 1):
            before = self.keys[-1] if index else hashlib.sha256(ascii(self.owner).encode()).digest()
            own = array("q", tokens[index * PAGE : (index + 1) * PAGE])
            self.keys.append(hashlib.sha256(before + own.tobytes()).digest())
        return self.keys[page]


class Pool:
    """The caller keeps its tracks' pages within `budget`. Those that only await reuse make way for them."""

    def __init__(self, model: Model, budget: int, fixed: bool, shares: bool) -> None:
        """A `fixed` pool has all its pages from the start. So has any on a CPU, where they cost nothing until used."""
        self.model, self.budget, self.shares = model, budget, shares
        self.cache = model.new_cache(budget if fixed or model.device.type == "cpu" else 0)
        # Pages by key and group, the longest unused first.
        self._prefixes: OrderedDict[tuple[bytes, int], int] = OrderedDict()

    def clear(self) -> None:
        """Every track is void after this."""
        self._prefixes.clear()
        self.cache.clear()

    def track(self, owner: str, prompt_length: int) -> Track:
        return Track(layers=self.model.layers, cache=self.cache, owner=owner, withdrawn=pages_for(prompt_length))

    def next_key(self, track: Track, tokens: Sequence[int], most: int) -> bytes | None:
        """Of the page that the track would fill next, if all of that is within its first `most` tokens."""
        is_whole = self.shares and track.length % PAGE == 0 and track.length + PAGE <= most
        return track.key(tokens, track.length // PAGE) if is_whole else None

    def _reach(self, track: Track, tokens: Sequence[int], most: int) -> int:
        """The most pages with which it could start. A sliding group needs only those of their last window."""
        paging, reach, gap = self.cache.paging, track.length // PAGE, -1
        for index in range(reach, most // PAGE):
            key = track.key(tokens, index)
            lacking = [slides for group, slides in enumerate(paging.slides) if (key, group) not in self._prefixes]
            if not all(lacking):
                break
            gap = index if lacking else gap
            reach = index + 1 if paging.first_page((index + 1) * PAGE) > gap else reach
        return reach

    def skip_ahead(self, track: Track, tokens: Sequence[int], most: int) -> int:
        """Takes the pages that are there already, up to `most` tokens. It returns how many tokens that saved."""
        start = track.length
        if not self.shares or start % PAGE or (end := self._reach(track, tokens, most)) * PAGE == start:
            return 0
        self.cache.enter(track)
        self.cache.drop(track, self.cache.paging.first_page(end * PAGE))
        for group, (pages, dropped) in enumerate(self.cache.holdings(track)):
            pages += [self.cache.hold(self._prefixes[key, group]) for key in track.keys[dropped + len(pages) : end]]
        track.length = end * PAGE
        return track.length - start

    def _slide(self, track: Track) -> None:
        """A prompt may come again with another end, but what follows it only whole. So only the prompt's pages stay."""
        self.cache.slide(track, track.length)
        for key in track.keys[track.withdrawn : track.dropped]:
            for group, slides in enumerate(self.cache.paging.slides):
                if slides and (page := self._prefixes.pop((key, group), None)) is not None:
                    self.cache.release(page)
        track.withdrawn = max(track.withdrawn, track.dropped)

    def step(
        self, feeds: Mapping[Track, Sequence[int]], rows: Sequence[int], states: list[Tensor] | None = None
    ) -> Sequence[Tensor]:
        for track in feeds if self.cache.paging.window else ():
            self._slide(track)
        lacking = sum(pages_for(track.length + len(ids)) - pages_for(track.length) for track, ids in feeds.items())
        if (excess := self.cache.pages_in_use + lacking * len(self.cache.paging.slides) - self.budget) > 0:
            idle = (key for key, page in self._prefixes.items() if not self.cache.is_shared(page))
            for key in [next(idle) for _ in range(excess)]:
                self.cache.release(self._prefixes.pop(key))
        return self.model.step(self.cache, feeds, rows, states)  # type: ignore[arg-type]

    def settle(self, track: Track, tokens: Sequence[int], length: int) -> None:
        """Only the track's first `length` tokens were right, and they are those of `tokens`."""
        if length < track.length:
            self.cache.truncate(track, length)
        for index in range(track.offered, track.length // PAGE if self.shares else 0):
            key = track.key(tokens, index)
            for group, (pages, dropped) in enumerate(self.cache.holdings(track)):
                if index >= dropped and (key, group) not in self._prefixes:
                    self._prefixes[key, group] = self.cache.hold(pages[index - dropped])
            track.offered = index + 1

    def release(self, track: Track) -> None:
        # So that a text's end is dropped before its start.
        for key in product(reversed(track.keys), range(len(self.cache.paging.slides))):
            if key in self._prefixes:
                self._prefixes.move_to_end(key)
        self.cache.truncate(track, 0)
        track.offered = 0
