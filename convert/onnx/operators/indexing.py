"""Operators that pick or place elements by index. Ties and repeated indices are settled the same way everywhere."""

import math
from typing import Literal

import torch
from torch import Tensor

from ....sparse_ops.general import operations as exact
from .table import operator, wrapped

Reduction = Literal["none", "add", "max", "min"]


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = range(x.ndim)[axis]
    picked = exact.take(x.movedim(axis, 0), wrapped(indices, x.shape[axis]).flatten()).movedim(0, axis)
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return exact.moved(x, lambda values: values.gather(axis, wrapped(indices, x.shape[axis])))


def _rows(x: Tensor, indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, Tensor]:
    """x with the indexed axes as one, and the row of it that each index tuple names."""
    depth, batches = batch_dims + indices.shape[-1], math.prod(x.shape[:batch_dims])
    rows = torch.arange(batches, device=x.device).repeat_interleave(math.prod(indices.shape[batch_dims:-1]))
    for size, column in zip(x.shape[batch_dims:depth], indices.unbind(-1), strict=True):
        rows = rows * size + wrapped(column, size).flatten()
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:]), rows


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    table, rows = _rows(x, indices, batch_dims)
    return exact.take(table, rows).reshape((*indices.shape[:-1], *table.shape[1:]))


def _place(table: Tensor, rows: Tensor, updates: Tensor, reduction: Reduction) -> Tensor:
    updates, count = updates.reshape(len(rows), *table.shape[1:]), len(table)
    if reduction == "none":  # the last update of a row wins
        places = torch.arange(count + len(rows), device=table.device)
        return exact.take(torch.cat([table, updates]), places[:count].scatter_reduce(0, rows, places[count:], "amax"))
    if reduction == "add":
        floats = table.is_floating_point()
        return table + exact.scatter(updates, rows, count) if floats else table.index_add(0, rows, updates)
    rows = rows.view(-1, *[1] * (table.ndim - 1)).expand_as(updates)
    y = table.scatter_reduce(0, rows, updates, f"a{reduction}")
    return y + 0.0 if y.is_floating_point() else y


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    return _place(*_rows(x, indices), updates, reduction).reshape(x.shape)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    places = gather_elements(torch.arange(x.numel(), device=x.device).view(x.shape), indices, axis=axis)
    return _place(x.flatten(), places.flatten(), updates, reduction).reshape(x.shape)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return gather(x.flatten() if axis is None else x, condition.nonzero()[:, 0], axis=axis or 0)


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero().T


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    indices, count = indices.long().unsqueeze(-1), int(depth)
    hot = torch.where(indices < 0, indices + count, indices) == torch.arange(count, device=indices.device)
    return exact.select(hot, values[1], values[0]).movedim(-1, axis)


@operator("TopK")
def top_k(x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Equals keep their order. Adding 0 makes -0 and +0 equals for a radix sort too."""
    order = (x.detach() + 0).sort(dim=axis, descending=bool(largest), stable=True).indices.narrow(axis, 0, int(k))
    return exact.pick(x, axis, order), order
