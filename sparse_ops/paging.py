"""How a model's layers share the cache's pages, and which pages a sliding window still needs."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

from .errors import BadInput

PAGE = 32  # slots; a slot holds one token's keys and values
SPARE = PAGE  # tokens that are kept beyond a window, so that wrong guesses can be taken back
MOST_GROUPS = 8  # each costs every step a row of its table


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def count_holes(mask: Tensor) -> int:
    """The most padding that follows a row's first real token. A window counts real tokens, so it reaches past that."""
    return 0 if mask.all() else int(((mask == 0) & (mask.bool().cumsum(1) > 0)).sum(1).max())


class Home(NamedTuple):
    """A layer's."""

    group: int
    row: int  # within a page


class Paging(NamedTuple):
    """A page holds 32 tokens of one group of layers, and all pages are of one size, so that one pool serves all.

    Layers that slide have groups of their own, which give their old pages back.
    """

    homes: tuple[Home, ...]
    slides: tuple[bool, ...]  # for each group
    depth: int  # layers in a page
    window: int  # the widest, or 0

    @classmethod
    def of(cls, windows: Sequence[int | None]) -> Self:
        """From each layer's window."""
        kinds = [[i for i, window in enumerate(windows) if bool(window) == slides] for slides in (False, True)]

        def cost(depth: int) -> tuple[bool, int]:
            """A group that is not full wastes its rows, and those that never slide count the most."""
            full, sliding = map(len, kinds)
            return -(-full // depth) - (-sliding // depth) > MOST_GROUPS, 16 * (-full % depth) + -sliding % depth

        depth = min(range(len(windows), 0, -1), key=cost, default=1)
        groups = [layers[first : first + depth] for layers in kinds for first in range(0, len(layers), depth)]
        homes = {layer: Home(group, row) for group, layers in enumerate(groups) for row, layer in enumerate(layers)}
        slides, widest = tuple(bool(windows[x[0]]) for x in groups), max((x or 0 for x in windows), default=0)
        return cls(tuple(homes[layer] for layer in range(len(windows))), slides, depth, widest)

    def check_layer(self, layer: int) -> None:
        if not 0 <= layer < len(self.homes):
            raise BadInput(f"the cache has {len(self.homes)} layers, but the model uses layer {layer}")

    def home(self, layer: int, window: int | None) -> Home:
        """For attention that looks so far back."""
        self.check_layer(layer)
        if self.slides[self.homes[layer].group] and not 0 < (window or 0) <= self.window:
            raise BadInput(f"the cache was made by a model whose block {layer} sees only {self.window} tokens")
        return self.homes[layer]

    def first_page(self, length: int) -> int:
        """The first that a sliding layer reads when it adds to so many tokens."""
        return max(0, length - self.window) // PAGE if self.window else 0

    def sliding_pages(self, step: int) -> int:
        """The most that a sliding group holds while it adds so many tokens."""
        return pages_for(self.window + SPARE + step) + 1

    def most_pages(self, length: int, step: int) -> int:
        """That a sequence holds on its way to that length, in steps of at most so many tokens."""
        whole, sliding = pages_for(length), sum(self.slides)
        return (len(self.slides) - sliding) * whole + sliding * min(whole, self.sliding_pages(step))
