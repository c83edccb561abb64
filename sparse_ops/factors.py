"""Two floating-point factors as users have them, and the one canonical form of their product."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from . import arithmetic
from .errors import BadInput
from .formats.packed import CHUNK, check_finite, row_chunks


@dataclass(frozen=True)
class DoubleSparseLegacy:
    """A weight m×n as `a @ b`. The factors may be dense or in any of torch's sparse layouts."""

    m: int
    n: int
    k: int
    a: Tensor
    b: Tensor

    def __post_init__(self) -> None:
        if self.a.shape != (self.m, self.k) or self.b.shape != (self.k, self.n):
            a, b = ("×".join(map(str, factor.shape)) for factor in (self.a, self.b))
            swapped = self.b.shape[:1] + self.a.shape[1:] == (self.m, self.n) and self.b.shape[1:] == self.a.shape[:1]
            hint = "Are a and b swapped?" if swapped else f"They must be {self.m}×k and k×{self.n}, with k={self.k}."
            raise BadInput(f"a is {a} and b is {b}, but the layer is {self.m}×{self.n}. {hint}")
        if not all(0 < size <= arithmetic.MAX_WIDTH for size in (self.m, self.n, self.k)):
            raise BadInput(f"m, n and k are {self.m}, {self.n} and {self.k}; each must be 1 to {arithmetic.MAX_WIDTH}")
        if max(self.m, self.n) * self.k > arithmetic.MAX_FACTOR:
            raise BadInput(f"m, n and k are {self.m}, {self.n} and {self.k}; a factor may have at most 2^30 entries")

    def dense(self) -> tuple[Tensor, Tensor]:
        """Both factors as checked, dense float32 on the CPU."""
        return _dense(self.a, "a"), _dense(self.b, "b")


def _check_indices(x: Tensor, name: str) -> None:
    """torch trusts these, and writes out of bounds if they are wrong."""
    if x.layout == torch.sparse_coo and x.sparse_dim() == 2:
        bounded = list(zip(x._indices(), x.shape, strict=False))
    elif x.layout in (torch.sparse_csr, torch.sparse_csc):
        by_rows = x if x.layout == torch.sparse_csr else x.t()
        offsets, indices = by_rows.crow_indices(), by_rows.col_indices()
        fits = offsets.shape == (by_rows.shape[0] + 1,) and indices.shape == by_rows.values().shape
        if not fits or offsets[0] != 0 or offsets[-1] != indices.numel() or (offsets[1:] < offsets[:-1]).any():
            raise BadInput(f"{name} has bad indices: its offsets do not rise from 0 to its {indices.numel()} values")
        bounded = [(indices, by_rows.shape[1])]
    else:
        raise BadInput(f"{name} has the layout {x.layout}; save it as CSR, CSC, COO or dense")
    for indices, size in bounded:
        if outside := [int(end) for end in (indices.aminmax() if len(indices) else ()) if not 0 <= end < size]:
            raise BadInput(f"{name} has bad indices: index {outside[0]} is outside 0 to {size - 1}")


def _entries(x: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Rows, columns and values, in parts: fresh memory for all of them at once costs more than the work."""
    if x.layout == torch.sparse_coo:
        yield from zip(*(part.split(CHUNK) for part in (*x._indices(), x._values())), strict=True)
    elif x.layout == torch.sparse_csc:
        yield from ((rows, columns, values) for columns, rows, values in _entries(x.t()))
    else:
        for chunk in row_chunks(*x.shape):
            offsets = x.crow_indices()[chunk.start : chunk.stop + 1].long()
            own = slice(int(offsets[0]), int(offsets[-1]))
            yield torch.repeat_interleave(offsets.diff()) + chunk.start, x.col_indices()[own], x.values()[own]


def _added_up(x: Tensor) -> Tensor:
    """COO as dense. An entry's values are added one by one in float64, from the lowest up, whatever their order."""
    rows, columns = x._indices().numpy()
    values, places = x._values().double().numpy(), rows * x.shape[1] + columns
    order, sums = np.lexsort((values, places)), np.zeros(x.numel())
    with np.errstate(invalid="ignore", over="ignore"):  # what is not finite is refused afterwards
        np.add.at(sums, places[order], values[order])
    return torch.from_numpy(sums).view(x.shape).float()


def _dense(x: Tensor, name: str) -> Tensor:
    if not x.is_floating_point():
        raise BadInput(f"{name} holds {x.dtype}, not floating-point values")
    x, dense = x.detach().cpu(), torch.zeros(x.shape, dtype=torch.float32)
    if x.layout == torch.strided:
        dense.copy_(x)
    else:
        _check_indices(x, name)
        listed = 0
        for rows, columns, values in _entries(x):
            kept = values.float().nonzero()[:, 0]
            dense.numpy().put((rows.long() * x.shape[1] + columns)[kept].numpy(), values.float()[kept].numpy())
            listed += len(kept)
        if int(dense.count_nonzero()) != listed:
            if x.layout != torch.sparse_coo:  # the only layout in which torch allows it
                raise BadInput(f"{name} has bad indices: it lists an entry twice")
            dense = _added_up(x)
    check_finite(dense, name)
    for chunk in row_chunks(*dense.shape):
        dense[chunk] = arithmetic.flush(dense[chunk])
    return dense


def _lengths(x: Tensor) -> Tensor:
    return torch.cat([x[rows].count_nonzero(1) for rows in row_chunks(*x.shape)])


def canonical_factors(legacy: DoubleSparseLegacy) -> tuple[Tensor, Tensor]:
    """The same product, in a form that does not depend on the order of the inner indices or on dead ones."""
    a, b = legacy.dense()
    a_columns, lengths = a.T.contiguous(), _lengths(b)
    live = ((lengths > 0) & (_lengths(a_columns) > 0)).nonzero()[:, 0].tolist()
    if not live:
        return a.new_zeros(legacy.m, 1), b.new_zeros(1, legacy.n)

    def rank(index: int) -> tuple[int, bytes, bytes]:
        row, column = (x[index].numpy().astype(">f4").tobytes() for x in (b, a_columns))
        return -int(lengths[index]), row, column

    order = sorted(live, key=rank)
    a_columns, b = a_columns[order], b[order]
    # With a's columns of unit norm, the inner vector's entries are as large as they matter.
    norms = torch.cat([arithmetic.norm(a_columns[rows]) for rows in row_chunks(*a_columns.shape)])
    return a_columns.div_(norms).T, b.mul_(norms)
