"""Two floating-point factors as users have them, and the one canonical form of their product."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from . import arithmetic
from .errors import BadInput
from .packed import check_finite, row_chunks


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

    def dense(self) -> tuple[Tensor, Tensor]:
        """Both factors as checked, dense float32 on the CPU."""
        return _dense(self.a, "a"), _dense(self.b, "b")


def _check_indices(x: Tensor, name: str) -> None:
    """torch trusts these, and writes out of bounds if they are wrong."""
    if x.layout == torch.sparse_coo:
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
        if len(outside := indices[(indices < 0) | (indices >= size)]):
            raise BadInput(f"{name} has bad indices: index {int(outside[0])} is outside 0 to {size - 1}")


def _dense(x: Tensor, name: str) -> Tensor:
    if not x.is_floating_point():
        raise BadInput(f"{name} holds {x.dtype}, not floating-point values")
    x = x.detach().cpu()
    if x.layout != torch.strided:
        _check_indices(x, name)
        entries = x.to_sparse_coo()
        (rows, columns), values = entries._indices().long(), entries._values().float()
        places, values = (rows * x.shape[1] + columns)[values != 0], values[values != 0]
        taken = torch.zeros(math.prod(x.shape), dtype=torch.bool).index_fill_(0, places, True)
        if int(taken.count_nonzero()) != len(places):  # adding them up would depend on their order
            raise BadInput(f"{name} has bad indices: it lists an entry twice")
        x = torch.zeros(x.shape, dtype=torch.float32).put_(places, values)
    check_finite(x, name)
    return arithmetic.flush(x.float())


def canonical_factors(legacy: DoubleSparseLegacy) -> tuple[Tensor, Tensor]:
    """The same product, in a form that does not depend on the order of the inner indices or on dead ones."""
    a, b = legacy.dense()
    a_columns, lengths = a.T.contiguous(), b.count_nonzero(1)
    live = ((lengths > 0) & (a_columns.count_nonzero(1) > 0)).nonzero()[:, 0].tolist()
    if not live:
        return a.new_zeros(legacy.m, 1), b.new_zeros(1, legacy.n)

    def rank(index: int) -> tuple[int, bytes, bytes]:
        row, column = (x[index].numpy().astype(">f4").tobytes() for x in (b, a_columns))
        return -int(lengths[index]), row, column

    order = sorted(live, key=rank)
    a_columns, b = a_columns[order], b[order]
    # With a's columns of unit norm, the inner vector's entries are as large as they matter.
    norms = torch.cat([arithmetic.norm(a_columns[rows]) for rows in row_chunks(*a_columns.shape)])
    return (a_columns / norms).T.contiguous(), b * norms
