"""A model's cache within a budget of pages. Full pages outlive their sequence, for the next that starts alike."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..cache import PAGE, CachedSequence, pages_for
from .model import Model


@dataclass(eq=False)
class Track(CachedSequence):
    owner: str = ""  # only tracks of one owner share pages
    keys: list[bytes] = field(default_factory=list)  # for each full page, a digest of all the tokens up to its end
    offered: int = 0  # pages that others can find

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
        self._prefixes: OrderedDict[bytes, int] = OrderedDict()  # the longest unused comes first

    def clear(self) -> None:
        """Every track is void after this."""
        self._prefixes.clear()
        self.cache.clear()

    def track(self, owner: str) -> Track:
        return Track(layers=self.model.layers, cache=self.cache, owner=owner)

    def next_key(self, track: Track, tokens: Sequence[int], most: int) -> bytes | None:
        """Of the page that the track would fill next, if all of that is within its first `most` tokens."""
        is_whole = self.shares and track.length % PAGE == 0 and track.length + PAGE <= most
        return track.key(tokens, track.length // PAGE) if is_whole else None

    def skip_ahead(self, track: Track, tokens: Sequence[int], most: int) -> int:
        """Takes the pages that are there already, up to `most` tokens. It returns how many tokens that saved."""
        start = track.length
        while (key := self.next_key(track, tokens, most)) and (page := self._prefixes.get(key)) is not None:
            track.pages.append(self.cache.hold(page))
            track.length += PAGE
        return track.length - start

    def step(
        self, feeds: Mapping[Track, Sequence[int]], rows: Sequence[int], states: list[Tensor] | None = None
    ) -> Sequence[Tensor]:
        lacking = sum(pages_for(track.length + len(ids)) - len(track.pages) for track, ids in feeds.items())
        if (excess := self.cache.pages_in_use + lacking - self.budget) > 0:
            idle = (key for key, page in self._prefixes.items() if not self.cache.is_shared(page))
            for key in [next(idle) for _ in range(excess)]:
                self.cache.release(self._prefixes.pop(key))
        return self.model.step(self.cache, feeds, rows, states)  # type: ignore[arg-type]

    def settle(self, track: Track, tokens: Sequence[int], length: int) -> None:
        """Only the track's first `length` tokens were right, and they are those of `tokens`."""
        if length < track.length:
            self.cache.truncate(track, length)
        for index in range(track.offered, track.length // PAGE if self.shares else 0):
            if (key := track.key(tokens, index)) not in self._prefixes:
                self._prefixes[key] = self.cache.hold(track.pages[index])
            track.offered = index + 1

    def release(self, track: Track) -> None:
        for key in reversed(track.keys):  # so that a text's end is dropped before its start
            if key in self._prefixes:
                self._prefixes.move_to_end(key)
        self.cache.truncate(track, 0)
        track.offered = 0
