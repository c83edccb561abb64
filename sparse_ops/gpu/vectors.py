"""The operations that take one token's vector at a time, each as one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import arithmetic, packed
from ..packed import Packed
from .launch import await_turn, launch
from .scalars import (
    digits,
    exp,
    flush,
    gain_of,
    largest_block,
    magnitude,
    nearest,
    polynomial,
    scale_of,
    squares,
)

WORD = tl.constexpr(packed.WORD)
GROUP = tl.constexpr(packed.GROUP)
TURN = tl.constexpr(arithmetic.TURN)
COS_TERMS = tl.constexpr(tuple(arithmetic.COS_TERMS))
SIN_TERMS = tl.constexpr(tuple(arithmetic.SIN_TERMS))
FLAT = 1024  # elements for one program of an elementwise kernel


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
            total += rounded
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


@triton.jit
def _places(count: tl.tensor, FLAT: tl.constexpr, OVERLAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    await_turn(OVERLAP)
    places = tl.program_id(0).to(tl.int64) * FLAT + tl.arange(0, FLAT)
    return places, places < count


def _flat(kernel: triton.JITFunction, y: Tensor, *arguments: Tensor | int | None) -> Tensor:
    launch(kernel, (triton.cdiv(y.numel(), FLAT),), y, y.numel(), *arguments, FLAT=FLAT, num_warps=8)
    return y


@triton.jit
def _add(y: tl.tensor, count: tl.tensor, a: tl.tensor, b: tl.tensor, FLAT: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    tl.store(y + places, flush(tl.load(a + places, inside) + tl.load(b + places, inside)), inside)


def add(a: Tensor, b: Tensor) -> Tensor:
    return _flat(_add, a.new_empty(a.shape), a, b)


@triton.jit
def _gate(
    y: tl.tensor, count: tl.tensor, gates: tl.tensor, up: tl.tensor, FLAT: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    x = tl.load(gates + places, inside)
    e = exp(-tl.abs(x))
    tl.store(y + places, flush(tl.div_rn(tl.where(x < 0, x * e, x), e + 1.0) * tl.load(up + places, inside)), inside)


def gate(x: Tensor, up: Tensor) -> Tensor:
    return _flat(_gate, x.new_empty(x.shape), x, up)


@triton.jit
def _rotary(
    y: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    amplitude: tl.tensor,
    half: tl.tensor,
    FLAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    position = tl.load(positions + places // (2 * half), inside).to(tl.float32)
    turns = (position * tl.load(frequencies + places % half)).to(tl.float64) * (1 / TURN)
    angle = (turns - ((turns + 6755399441055744.0) - 6755399441055744.0)) * TURN  # 1.5 × 2^52 rounds, as in `nearest`
    square = angle * angle
    cos, sin = polynomial(square, COS_TERMS, 11), polynomial(square, SIN_TERMS, 11) * angle
    wave = tl.where(places // half % 2 == 0, cos, sin).to(tl.float32)
    tl.store(y + places, flush(wave * tl.load(amplitude)), inside)


def rotary(positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
    y = frequencies.new_empty(*positions.shape, 2 * len(frequencies))
    return _flat(_rotary, y, positions, frequencies, amplitude, len(frequencies))


@triton.jit
def _rotate(
    y: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    waves: tl.tensor,
    n: tl.tensor,
    half: tl.tensor,
    FLAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    is_first = places // half % 2 == 0
    waves += places // n * 2 * half + places % half
    own = tl.load(x + places, inside) * tl.load(waves, inside)
    other = tl.load(x + tl.where(is_first, places + half, places - half), inside) * tl.load(waves + half, inside)
    tl.store(y + places, flush(tl.where(is_first, own - other, own + other)), inside)


def rotate(x: Tensor, waves: Tensor) -> Tensor:
    return _flat(_rotate, x.new_empty(x.shape), x, waves, x.shape[-1], waves.shape[-1] // 2)


@triton.jit
def multipliers_at(
    multipliers: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    groups = tl.cdiv(n, WORD) * (WORD // GROUP)
    return tl.load(multipliers + rows * groups + columns // GROUP, inside, 0).to(tl.int32)


@triton.jit
def dense_integers(
    values: tl.tensor, multipliers: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Entries of a dense `Packed` matrix, as int32."""
    integers = tl.load(values + rows * n + columns, inside, 0).to(tl.int32)
    if multipliers is not None:
        integers *= multipliers_at(multipliers, rows, columns, n, inside)
    return integers


@triton.jit
def _embed(
    y: tl.tensor,
    count: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    multipliers: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    FLAT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    places, inside = _places(count, FLAT, OVERLAP)
    rows = tl.load(ids + places // n, inside, 0).to(tl.int64)
    known = inside & (rows >= 0) & (rows < m)  # under torch.compile nobody has checked
    integers = dense_integers(values, multipliers, rows, places % n, n, known)
    tl.store(y + places, integers.to(tl.float32) * tl.load(scales + rows, known, float("nan")), inside)


def embed(ids: Tensor, matrix: Packed) -> Tensor:
    y = matrix.scales.new_empty(*ids.shape, matrix.columns)
    return _flat(_embed, y, ids, matrix.values, matrix.multipliers, matrix.scales, matrix.rows, matrix.columns)
