"""Quantising and the norm: one kernel each, with a program for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_turn, launch
from .scalars import digits, flush, gain_of, largest_block, magnitude, nearest, scale_of, squares


def _row_options(n: int) -> dict[str, int]:
    """Few variants, since each is compiled when first met."""
    return {"CHUNK": 1024, "num_warps": 4} if n <= 1024 else {"CHUNK": 4096, "num_warps": 16}


@triton.jit
def _chunk(x: tl.tensor, first: tl.tensor, n: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    columns = first + tl.arange(0, CHUNK)
    return tl.load(x + columns, columns < n, 0.0)


@triton.jit
def _gain(x: tl.tensor, n: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    peaks = tl.zeros((CHUNK,), tl.int32)
    for first in range(0, n, CHUNK):
        peaks = tl.maximum(peaks, magnitude(_chunk(x, first, n, CHUNK)))
    return gain_of(tl.max(peaks))


@triton.jit
def _quantise(
    x: tl.tensor,
    integers: tl.tensor,
    scales: tl.tensor,
    totals: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    x += token * n
    await_turn(OVERLAP)
    gain, largest = _gain(x, n, CHUNK), tl.zeros((), tl.int64)
    for first in range(0, n, CHUNK):
        largest = tl.maximum(largest, largest_block(_chunk(x, first, n, CHUNK), gain))
    scale, total = scale_of(largest, gain), tl.zeros((CHUNK,), tl.int32)
    for first in range(0, width, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        rounded = nearest(tl.div_rn(_chunk(x, first, n, CHUNK), scale))
        if totals is None:
            tl.store(integers + token * width + columns, rounded.to(tl.int16), columns < width)
        else:
            high, low = digits(rounded)
            tl.store(integers + 2 * token * width + columns, high, columns < width)
            tl.store(integers + (2 * token + 1) * width + columns, low, columns < width)
            total += rounded.to(tl.int16)  # a NaN leaves junk, whose sum Triton 3.6 cannot interpret
    tl.store(scales + token, scale)
    if totals is not None:
        tl.store(totals + token, tl.sum(total))


def quantise(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """[tokens, n] to int16 [tokens, width], padded with zeros, and the scales."""
    tokens, n = x.shape
    integers, scales = x.new_empty(tokens, width, dtype=torch.int16), x.new_empty(tokens)
    launch(_quantise, (tokens,), x, integers, scales, None, n, width, **_row_options(n))
    return integers, scales


def quantise_digits(x: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """The same as int8 [tokens, 2, width], then the scales, and each token's sum."""
    tokens, n = x.shape
    planes, scales = x.new_empty(tokens, 2, width, dtype=torch.int8), x.new_empty(tokens)
    totals = x.new_empty(tokens, dtype=torch.int32)
    launch(_quantise, (tokens,), x, planes, scales, totals, n, width, **_row_options(n))
    return planes, scales, totals


@triton.jit
def _rms_norm(
    x: tl.tensor,
    y: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    n: tl.tensor,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * n
    await_turn(OVERLAP)
    gain, total = _gain(x + start, n, CHUNK), tl.zeros((CHUNK,), tl.int64)
    for first in range(0, n, CHUNK):
        total += squares(_chunk(x + start, first, n, CHUNK), gain)
    mean = tl.div_rn(tl.div_rn(tl.div_rn(tl.sum(total).to(tl.float32), tl.cast(n, tl.float32)), gain), gain)
    root = tl.sqrt_rn(mean + tl.load(eps))
    for first in range(0, n, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        normed = tl.div_rn(_chunk(x + start, first, n, CHUNK), root) * _chunk(weight, first, n, CHUNK)
        tl.store(y + start + columns, flush(normed), columns < n)


def rms_norm(x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
    y, n = x.new_empty(x.shape), x.shape[-1]
    launch(_rms_norm, (x.numel() // n,), x, y, weight, eps, n, **_row_options(n))
    return y
