"""Operators that reduce axes."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ....sparse_ops.general import functions
from ....sparse_ops.general import operations as exact
from ....sparse_ops.general.windows import padded
from .table import OPERATORS, Ints, Operator, cast, ints, operator

Reduce = Callable[[Tensor, list[int]], Tensor]  # which keeps the axes


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return exact.total(x.float(), axes)
    return x.sum(axes, keepdim=True) if axes else x


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return exact.mean(x.float(), axes)
    return _sum(x, axes).div(max(1, math.prod(x.shape[axis] for axis in axes)), rounding_mode="trunc")


def _squares(x: Tensor, axes: list[int]) -> Tensor:
    return exact.total_of_squares(x.float(), axes) if x.is_floating_point() else _sum(x * x, axes)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    """A product cannot be exact, so its order is fixed: neighbours in pairs, again and again."""
    for axis in axes:
        x = x.movedim(axis, -1)
        while x.shape[-1] != 1:
            x = padded(x, [0], [x.shape[-1] % 2 if x.shape[-1] else 2], 1)
            x = x[..., ::2] * x[..., 1::2]
        x = x.movedim(-1, axis)
    return x


def _reversed(x: Tensor) -> Tensor:
    """Its own inverse, which turns the order round without overflow. A zero becomes +0."""
    return 0.0 - x if x.is_floating_point() else ~x


def _largest(x: Tensor, axes: list[int]) -> Tensor:
    if not x.numel():
        lowest = -math.inf if x.is_floating_point() else x.dtype != torch.bool and torch.iinfo(x.dtype).min
        return x.new_full([1 if axis in axes else size for axis, size in enumerate(x.shape)], lowest)
    for axis in axes:
        x = exact.largest(x, axis)
    return x


def _log_sum_exp(x: Tensor, axes: list[int]) -> Tensor:
    if not x.is_floating_point() and x.numel():  # float32 may not hold the integers, but only their differences matter
        top = _largest(x, axes)
        rest = _log_sum_exp((x.double() - top.double()).float(), axes)
        return top + torch.where(rest < -top, rest.ceil(), rest.floor()).long()
    top = _largest(x.detach().float(), axes).nan_to_num(0, 0, 0)
    return exact.apply(exact.total(exact.apply(x.float() - top, functions.exp), axes), functions.log) + top


def _norm(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return exact.apply(_squares(x, axes), functions.sqrt)
    # In Python's integers, since no type holds the squares.
    squares = np.asarray(np.sum(x.cpu().numpy().astype(object) ** 2, tuple(axes), keepdims=True), object)
    roots = [min(math.isqrt(total), torch.iinfo(x.dtype).max) for total in squares.flat]
    return x.new_tensor(roots).view(squares.shape)


def _reduction(reduce: Reduce) -> Operator:
    def run(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = [range(x.ndim)[axis] for axis in ints(axes)] or ([] if noop_with_empty_axes else list(range(x.ndim)))
        y = cast(reduce(x, chosen), x.dtype)
        return y if keepdims else y.squeeze(chosen)

    return run


REDUCTIONS: dict[str, Reduce] = {
    "Sum": _sum,
    "Mean": _mean,
    "SumSquare": _squares,
    "L1": lambda x, axes: _sum(x.abs(), axes),
    "L2": _norm,
    "LogSum": lambda x, axes: exact.apply(_sum(x, axes).float(), functions.log),
    "LogSumExp": _log_sum_exp,
    "Prod": _product,
    "Max": _largest,
    "Min": lambda x, axes: _reversed(_largest(_reversed(x), axes)),
}
OPERATORS.update((f"Reduce{name}", _reduction(reduce)) for name, reduce in REDUCTIONS.items())
OPERATORS.update(
    GlobalAveragePool=lambda x: OPERATORS["ReduceMean"](x, range(2, x.ndim)),
    GlobalMaxPool=lambda x: OPERATORS["ReduceMax"](x, range(2, x.ndim)),
    ArgMin=lambda x, *, axis=0, keepdims=1, select_last_index=0: arg_max(
        _reversed(x), axis=axis, keepdims=keepdims, select_last_index=select_last_index
    ),
)


@operator("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))
    return x.argmax(axis, bool(keepdims))


@operator("CumSum")
def running_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    y = x.movedim(int(axis), -1)
    y = y.flip(-1) if reverse else y
    y = padded(y, [1], [-1]) if exclusive and x.numel() else y
    y = exact.running_total(y.float(), -1) if x.is_floating_point() and x.numel() else y.cumsum(-1)
    return cast(y.flip(-1) if reverse else y, x.dtype).movedim(-1, int(axis))
