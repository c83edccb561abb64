"""The engine on a split model. Rank 0 alone schedules, and tells the others what each step holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..cache import CachedSequence, KVCache
from ..paging import PAGE
from ..parallel.ranks import Orders
from .model import Feeds, Model


@dataclass(frozen=True)
class Leader(Model):
    """Its sequences may share only full pages, since the others would not see a page being copied."""

    orders: Orders = field(kw_only=True)

    def step(
        self, cache: KVCache, feeds: Feeds, rows: Sequence[int], states: list[Tensor] | None = None
    ) -> Sequence[Tensor]:
        cache.reserve({sequence: len(ids) for sequence, ids in feeds.items()}, self.layers)
        places = [(sequence.length, sequence.pages, sequence.dropped, ids) for sequence, ids in feeds.items()]
        self.orders.pass_on((cache.capacity // PAGE, places, rows))
        return super().step(cache, feeds, rows, states)

    def dismiss(self) -> None:
        self.orders.pass_on(None)

    def follow(self) -> None:
        """What the other ranks do, until they are dismissed."""
        cache = None
        while order := self.orders.pass_on():
            pages, places, rows = order
            cache = cache or self.new_cache(pages)
            cache.grow_to(pages)
            feeds = {CachedSequence(n, own, self.layers, cache, dropped): ids for n, own, dropped, ids in places}
            super().step(cache, feeds, rows)
