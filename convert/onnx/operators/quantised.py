"""The operators of models with 8-bit weights."""

from typing import Literal

import torch
from torch import Tensor

from ....sparse_ops.general import operations as exact
from .table import DTYPES, cast, operator


def _spread(x: Tensor, values: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, for the whole of x, for each place along an axis, or for each block."""
    if block_size:
        return exact.moved(values, lambda v: v.repeat_interleave(block_size, axis)).narrow(axis, 0, x.shape[axis])
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.numel() > 1 else values.reshape(())


@operator("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: Literal[0, 1, 10, 11, 16] = 0,
) -> Tensor:
    """The quotient has the scale's type, unless `precision` names another."""
    dtype = DTYPES.get(precision, scale.dtype if scale.is_floating_point() else torch.float32)
    wide = torch.promote_types(dtype, torch.float32)
    top, bottom = (cast(values, dtype).to(wide) for values in (x, _spread(x, scale, axis, block_size)))
    y = cast(top / bottom, dtype).to(wide).round()
    if zero is None:
        return cast(y, DTYPES.get(output_dtype, torch.uint8))
    return cast(y + _spread(x, zero, axis, block_size), zero.dtype)


@operator("DequantizeLinear")
def dequantise(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    integers = x if zero is None else x.long() - _spread(x, zero, axis, block_size)
    y = exact.multiply(integers.float(), _spread(x, scale, axis, block_size).float())
    return cast(y, DTYPES.get(output_dtype, scale.dtype))


@operator("DynamicQuantizeLinear")
def quantise_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By its definition one scale serves the whole batch, so the batch does affect each result."""
    seen = x if x.numel() else x.new_zeros(1)
    low, high = seen.min().clamp(max=0), seen.max().clamp(min=0)
    scale = torch.where(high == low, 1.0, (high - low) / exact.number(255, x))
    zero = cast((-low / scale).round(), torch.uint8)
    return quantise(x, scale, zero), scale, zero


@operator("MatMulInteger")
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    """Bytes' products add up exactly in float64."""
    a = a.double() if a_zero is None else a.double() - (a_zero[:, None] if a_zero.ndim == 1 < a.ndim else a_zero)
    return torch.matmul(a, b.double() if b_zero is None else b.double() - b_zero).long().int()
