"""The byte rule. Its transform and its product both run on int8 tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import byte_rule
from ...formats.low_bit import Int8
from ...formats.packed import padded
from .launch import await_turn, launch
from .routing import EVERY_ROW, Choice, chosen_rows
from .rows import rescale
from .scalars import PEAK, at_least, flush, gain_of, magnitude, nearest

RUN, LARGEST = tl.constexpr(byte_rule.RUN), tl.constexpr(byte_rule.LARGEST)
FEW_TOKENS = 16
FEW = {"ROWS": 16, "TOKENS": 16, "RUNS": 8, "num_warps": 4, "num_stages": 2}
MANY = {"ROWS": 64, "TOKENS": 128, "RUNS": 2, "num_warps": 8, "num_stages": 2}


@triton.jit
def _hadamard(runs: tl.tensor) -> tl.tensor:
    """Of int8 [runs, RUN], as int32."""
    shared = tl.arange(0, RUN)[:, None] & tl.arange(0, RUN)[None, :]
    odd = (0x96 >> ((shared ^ (shared >> 3)) & 7)) & 1  # 0x96 lists the parities of 0 to 7
    return tl.dot(runs, (1 - 2 * odd).to(tl.int8), out_dtype=tl.int32)


@triton.jit
def _column_scales(column_scales: tl.tensor, columns: tl.tensor, n: tl.tensor) -> tl.tensor:
    """From the bits of bfloat16."""
    return (tl.load(column_scales + columns, columns < n, 0).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(x: tl.tensor, column_scales: tl.tensor, columns: tl.tensor, n: tl.tensor) -> tl.tensor:
    return tl.load(x + columns, columns < n, 0.0) * _column_scales(column_scales, columns, n)


@triton.jit
def _mixed(scaled: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """An integer of up to 2^18 goes through as three digits of 7 bits."""
    whole = nearest(scaled * gain)
    high, middle, low = (whole >> 14).to(tl.int8), ((whole >> 7) & 127).to(tl.int8), (whole & 127).to(tl.int8)
    return ((_hadamard(high) << 14) + (_hadamard(middle) << 7) + _hadamard(low)).to(tl.float32)


@triton.jit
def _quantise_bytes(
    x: tl.tensor,
    column_scales: tl.tensor,
    integers: tl.tensor,
    scales: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    RUNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, places = tl.program_id(0).to(tl.int64), tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    x += token * n
    await_turn(OVERLAP)
    peaks = tl.zeros((RUNS, RUN), tl.int32)
    for first in range(0, n, RUNS * RUN):
        peaks = tl.maximum(peaks, magnitude(_scaled(x, column_scales, first + places, n)))
    gain, peaks = gain_of(tl.max(peaks)), tl.zeros((RUNS, RUN), tl.int32)
    for first in range(0, n, RUNS * RUN):
        peaks = tl.maximum(peaks, magnitude(_mixed(_scaled(x, column_scales, first + places, n), gain)))
    step = tl.div_rn(at_least(tl.max(peaks).to(tl.float32, bitcast=True), PEAK), LARGEST)
    for first in range(0, n, RUNS * RUN):
        rounded = nearest(tl.div_rn(_mixed(_scaled(x, column_scales, first + places, n), gain), step))
        tl.store(integers + token * width + first + places, rounded.to(tl.int8), first + places < width)
    tl.store(scales + token, tl.div_rn(step, gain))


@triton.jit
def _plane(first: tl.tensor, columns: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """As `pack_codes` lays it out."""
    byte = tl.load(first + columns % (8 * WIDTH), inside, 0).to(tl.int32)
    return (byte >> (columns % RUN // (8 * WIDTH) * WIDTH)) & ((1 << WIDTH) - 1)


@triton.jit
def _weights(
    values: tl.tensor,
    tables: tl.tensor,
    levels: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    BITS: tl.constexpr,
) -> tl.tensor:
    """int8. Past the width they are junk."""
    inside, run = columns < width, rows * (width // RUN) + columns // RUN
    if BITS == 8:
        weights = tl.load(values + rows * width + columns, inside, 0)
    else:
        LOW: tl.constexpr = 2 if BITS < 4 else 4
        codes = _plane(values + run * (8 * BITS), columns, inside, LOW)
        if BITS > LOW:
            codes |= _plane(values + run * (8 * BITS) + 8 * LOW, columns, inside, BITS - LOW) << LOW
        weights = tl.load(levels + tl.load(tables + run, inside, 0).to(tl.int32) * RUN + codes)
    return weights


@triton.jit(do_not_specialize=["tokens", "m"])
def _byte_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    y: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    routes: tl.tensor,
    chosen: tl.tensor,
    experts: tl.tensor,
    pairs_an_input: tl.tensor,
    tokens: tl.tensor,
    m: tl.tensor,
    width: tl.tensor,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    RUNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    TAKEN: tl.constexpr = TOKENS if routes is None else 1  # a pair has its weights to itself
    tile, token_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, TAKEN)
    rows = tile // token_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    token = tile % token_tiles * TAKEN + tl.arange(0, TOKENS)[None, :]
    wanted = (token < tokens) & (tl.arange(0, TOKENS)[None, :] < TAKEN)
    sums = tl.zeros((ROWS, TOKENS), tl.int32)
    await_turn(OVERLAP)
    source, base, known = token // pairs_an_input, 0, True
    if routes is not None:
        base, known = chosen_rows(routes, tile % token_tiles, chosen, experts, m)
    own = base + tl.minimum(rows, m - 1)
    for first in range(0, width, RUNS * RUN):
        columns = first + tl.arange(0, RUNS * RUN)
        weights = _weights(values, tables, levels, own, columns[None, :], width, BITS)
        inputs = tl.load(x + source * width + columns[:, None], wanted & (columns < width)[:, None], 0)
        sums = tl.dot(weights, inputs, sums, out_dtype=tl.int32)
    row_bias = None if bias is None else tl.load(bias + own)
    result = rescale(sums, tl.load(scales + own), tl.load(x_scales + source, wanted), row_bias)
    tl.store(y + token * m + rows, tl.where(known, result, 0.0), (rows < m) & wanted)


@triton.jit
def _restore(
    y: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    column_scales: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    BITS: tl.constexpr,
    RUNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, runs = tl.program_id(0).to(tl.int64), tl.program_id(1) * RUNS + tl.arange(0, RUNS)
    columns = runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    await_turn(OVERLAP)
    row = tl.load(ids + token).to(tl.int64)
    known = (row >= 0) & (row < m)  # under torch.compile nobody has checked
    mixed = _hadamard(_weights(values, tables, levels, tl.where(known, row, 0), columns, width, BITS)).to(tl.float32)
    result = (mixed * tl.load(scales + row, known, float("nan"))) * _column_scales(column_scales, columns, n)
    tl.store(y + token * n + columns, flush(result), columns < n)


def _stored(matrix: Int8) -> tuple[Tensor | None, ...]:
    return matrix.values, matrix.tensors.get("tables"), matrix.tensors.get("levels"), matrix.scales


def product(x: Tensor, matrix: Int8, bias: Tensor | None, choice: Choice = EVERY_ROW) -> Tensor:
    (inputs, n), m, width = x.shape, matrix.rows // choice.experts, padded(matrix.columns)
    tokens = inputs * choice.pairs_an_input
    integers, scales, y = x.new_empty(inputs, width, dtype=torch.int8), x.new_empty(inputs), x.new_empty(tokens, m)
    launch(_quantise_bytes, (inputs,), x, matrix.column_scales.view(torch.int16), integers, scales, n, width, RUNS=32)
    tile = FEW if tokens <= FEW_TOKENS or choice.routes is not None else MANY
    grid = (triton.cdiv(m, tile["ROWS"]) * triton.cdiv(tokens, tile["TOKENS"] if choice.routes is None else 1),)
    tensors = (integers, scales, y, *_stored(matrix), bias, *choice)
    launch(_byte_product, grid, *tensors, tokens, m, width, matrix.bits, **tile)
    return y


def embed(ids: Tensor, matrix: Int8) -> Tensor:
    y, sizes = (
        matrix.scales.new_empty(*ids.shape, matrix.columns),
        (matrix.rows, matrix.columns, padded(matrix.columns)),
    )
    grid, column_scales = (ids.numel(), triton.cdiv(matrix.columns, 16 * byte_rule.RUN)), matrix.column_scales
    launch(_restore, grid, y, ids, *_stored(matrix), column_scales.view(torch.int16), *sizes, matrix.bits, RUNS=16)
    return y
