"""Tensor parallelism: a matrix whose rows are dealt out among the ranks.

Every rank quantises the whole input and computes whole rows, so nothing is added across ranks and their number
cannot show in a result.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..batch import Value
from ..formats.packed import Packed
from ..model.matrix import Matrix
from .ranks import Ranks


def even_bounds(row_bytes: Tensor, ranks: int) -> list[int]:
    """Each rank's first row, and then the end: about equal bytes, and at least one row, for each."""
    running, places = pad(row_bytes.cumsum(0), (1, 0)), torch.arange(ranks + 1)
    bounds = torch.searchsorted(running, places * running[-1] // ranks)
    spare = (bounds - places).clamp(0, len(row_bytes) - ranks).cummax(0).values
    return [*(spare + places)[:-1].tolist(), len(row_bytes)]


@dataclass(frozen=True)
class Split:
    ranks: Ranks
    bounds: list[int]  # see `even_bounds`
    stored: int | None  # the whole matrix's non-zeros, if it is sparse
    nbytes: int  # of the whole matrix


class SplitMatrix(Matrix):
    """Its buffers hold this rank's rows. In all else it is the whole matrix."""

    def __init__(self, own: Packed, split: Split) -> None:
        super().__init__(own)
        self.split, self.rows = split, split.bounds[-1]
        self._own = slice(*split.bounds[split.ranks.rank : split.ranks.rank + 2])
        self._counts = [last - first for first, last in pairwise(split.bounds)]

    @property
    def stored(self) -> int:
        return self.rows * self.columns if self.split.stored is None else self.split.stored

    @property
    def nbytes(self) -> int:
        return self.split.nbytes

    def _side_by_side(self, own: Tensor) -> Tensor:
        """[..., this rank's rows] to [..., rows]."""
        parts = self.split.ranks.collect(pad(own, (0, max(self._counts) - own.shape[-1])).contiguous())
        return torch.cat([part[..., :count] for part, count in zip(parts, self._counts, strict=True)], -1)

    def to_dense(self) -> Tensor:
        return self._side_by_side(super().to_dense().T).T

    def product(self, x: Value, bias: Tensor | None) -> Value:
        return self._side_by_side(super().product(x, None if bias is None else bias[self._own]))

    def indexed(self, x: Value, routes: Value, bias: Tensor | None, experts: int) -> Value:
        """One rank has each expert. The others add zeros to its bits."""
        each, (numbers, shares) = self.rows // experts, routes.chunk(2, -1)
        routes, held = torch.cat([numbers - self._own.start // each, shares], -1), self.packed.rows // each
        own = super().indexed(x, routes, None if bias is None else bias[self._own], held)
        return self.split.ranks.add_up(own.view(torch.int32)).view(torch.float32)

    def lookup(self, ids: Value) -> Value:
        """One rank has each row. The others add zeros to its bits."""
        ours = (ids >= self._own.start) & (ids < self._own.stop)
        bits = super().lookup((ids - self._own.start) * ours).view(torch.int32) * ours.unsqueeze(-1)
        return self.split.ranks.add_up(bits).view(torch.float32)
