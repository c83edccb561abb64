"""Other tools' codes, under the 16-bit rule. Each kernel turns a tile of whole words into integers in registers."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...formats import packed
from ...formats.grouped import Grouped
from .launch import await_turn, launch
from .routing import EVERY_ROW, Choice, chosen_rows
from .rows import store_row_sums
from .scalars import BLOCK, digits
from .vectors import quantise

WORD = tl.constexpr(packed.WORD)
FEW = {"ROWS": 8, "WORDS": 16, "num_warps": 4}
EXPAND = {"ROWS": 8, "WORDS": 8, "num_warps": 8}


@triton.jit
def _rounded_product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a * b + 2**14) >> 15


@triton.jit
def _plane(first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """From each word's first byte [rows, words] to its fields [rows, words, 8, 8], as `pack_codes` has them."""
    stored = tl.load(first[:, :, None] + tl.arange(0, 8 * WIDTH)[None, None, :]).to(tl.int32)
    fields = (stored[:, :, None, :] >> (tl.arange(0, 8 // WIDTH) * WIDTH)[None, None, :, None]) & ((1 << WIDTH) - 1)
    return fields.reshape(first.shape[0], first.shape[1], 8, 8)


@triton.jit
def _terms(
    groups: tl.tensor, blocks: tl.tensor, lines: tl.tensor, words: tl.tensor, width: tl.tensor, group: tl.tensor
) -> tl.tensor:
    """[rows, words, 1, 8], for every 8 columns."""
    lines, columns = lines[:, None, None], words[None, :, None] * WORD + tl.arange(0, 8)[None, None, :] * 8
    terms = tl.load(groups + lines * tl.cdiv(width, group) + columns // group).to(tl.int32)
    if blocks is not None:
        terms = _rounded_product(
            terms << 8, tl.load(blocks + lines * tl.cdiv(width, BLOCK) + columns // BLOCK).to(tl.int32)
        )
    return terms[:, :, None, :]


@triton.jit
def _integers(
    values: tl.tensor,
    groups: tl.tensor,
    blocks: tl.tensor,
    levels: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    n: tl.tensor,
    BITS: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """int32 [rows, words · WORD]. The rows must be the matrix's. Past its last column they are junk."""
    LOW: tl.constexpr = 8 if BITS == 8 else 2 if BITS < 4 else 4
    count = tl.cdiv(n, WORD)
    words = tl.minimum(words, count - 1)
    first = values + (rows[:, None] * count + words[None, :]) * (8 * BITS)
    codes = _plane(first, LOW)
    if BITS > LOW:
        codes |= _plane(first + 8 * LOW, BITS - LOW) << LOW
    if levels is None:
        level = (codes << (32 - BITS)) >> 16
    elif BITS == 4:
        level = tl.load(levels + codes).to(tl.int32)
    else:
        level = _rounded_product(
            tl.load(levels + (codes >> 4)).to(tl.int32), tl.load(levels + 16 + (codes & 15)).to(tl.int32)
        )
    multipliers = _terms(groups, blocks, rows * PARTS, words, count * WORD, group)
    integers = _rounded_product(level, multipliers)
    if PARTS == 2:
        integers += multipliers + _terms(groups, blocks, rows * 2 + 1, words, count * WORD, group)
        integers = integers.to(tl.int16).to(tl.int32)
    return integers.permute(0, 1, 3, 2).reshape(rows.shape[0], words.shape[0] * WORD)


@triton.jit(do_not_specialize=["group", "tokens", "m"])
def _grouped_rows(
    x: tl.tensor,
    x_scales: tl.tensor,
    y: tl.tensor,
    values: tl.tensor,
    groups: tl.tensor,
    blocks: tl.tensor,
    levels: tl.tensor,
    group: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    routes: tl.tensor,
    chosen: tl.tensor,
    experts: tl.tensor,
    pairs_an_input: tl.tensor,
    tokens: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    BITS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0) % tokens  # neighbours in time, so that the second finds the weights in the cache
    rows = (tl.program_id(0) // tokens).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS, WORDS), tl.int64)
    await_turn(OVERLAP)
    source, base, known = token // pairs_an_input, 0, True
    if routes is not None:
        base, known = chosen_rows(routes, token, chosen, experts, m)
    own = base + tl.minimum(rows, m - 1)
    for first in range(0, tl.cdiv(n, WORD), WORDS):
        words, columns = first + tl.arange(0, WORDS), tl.arange(0, WORDS * WORD)[None, :] + first * WORD
        weights = _integers(values, groups, blocks, levels, group, own, words, n, BITS, PARTS)
        products = weights * tl.load(x + source * n + columns, columns < n, 0).to(tl.int32)
        sums += tl.sum(products.reshape(ROWS, WORDS, WORD), 2)
    store_row_sums(y + token * m, tl.sum(sums, 1), scales, bias, tl.load(x_scales + source), base, rows, m, known)


@triton.jit(do_not_specialize=["group", "first_row", "m"])
def _grouped_digits(
    planes: tl.tensor,
    totals: tl.tensor,
    values: tl.tensor,
    groups: tl.tensor,
    blocks: tl.tensor,
    levels: tl.tensor,
    group: tl.tensor,
    first_row: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    BITS: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    local = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, total = (first_row + tl.minimum(local, m - 1)).to(tl.int64), tl.zeros((ROWS,), tl.int32)
    await_turn(OVERLAP)
    for first in range(0, width // WORD, WORDS):
        words, columns = first + tl.arange(0, WORDS), tl.arange(0, WORDS * WORD)[None, :] + first * WORD
        integers = _integers(values, groups, blocks, levels, group, rows, words, n, BITS, PARTS)
        integers = tl.where(columns < n, integers, 0)
        high, low = digits(integers)
        places, inside = planes + local[:, None] * 2 * width + columns, (local < m)[:, None] & (columns < width)
        tl.store(places, high, inside)
        tl.store(places + width, low, inside)
        total += tl.sum(integers, 1)
    tl.store(totals + local, total, local < m)


@triton.jit(do_not_specialize=["group", "m"])
def _grouped_embed(
    y: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    groups: tl.tensor,
    blocks: tl.tensor,
    levels: tl.tensor,
    group: tl.tensor,
    scales: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    BITS: tl.constexpr,
    PARTS: tl.constexpr,
    WORDS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * WORDS
    words, columns = first + tl.arange(0, WORDS), tl.arange(0, WORDS * WORD)[None, :] + first * WORD
    await_turn(OVERLAP)
    row = tl.load(ids + token + tl.arange(0, 1)).to(tl.int64)
    known = (row >= 0) & (row < m)  # under torch.compile nobody has checked
    integers = _integers(values, groups, blocks, levels, group, tl.where(known, row, 0), words, n, BITS, PARTS)
    scale = tl.load(scales + row, known, float("nan"))[:, None]
    tl.store(y + token * n + columns, integers.to(tl.float32) * scale, columns < n)


def _stored(matrix: Grouped) -> tuple[Any, ...]:
    groups, *optional = (matrix.tensors[name] for name in ("groups", "blocks", "levels"))
    return matrix.values, groups, *(x if x.numel() else None for x in optional), matrix.group


def _form(matrix: Grouped) -> tuple[int, int]:
    return matrix.bits, matrix.tensors["groups"].shape[1]


def few_tokens(x: Tensor, matrix: Grouped, bias: Tensor | None, choice: Choice = EVERY_ROW) -> Tensor:
    tokens, n, m = len(x) * choice.pairs_an_input, x.shape[1], matrix.rows // choice.experts
    y, grid = x.new_empty(tokens, m), (triton.cdiv(m, FEW["ROWS"]) * tokens,)
    tensors = (*quantise(x, n), y, *_stored(matrix), matrix.scales, bias, *choice)
    launch(_grouped_rows, grid, *tensors, tokens, m, n, *_form(matrix), **FEW)
    return y


def expand(matrix: Grouped, planes: Tensor, totals: Tensor, first: int) -> None:
    """For `tiles.product`."""
    rows, _, width = planes.shape
    sizes = (first, rows, matrix.columns, width, *_form(matrix))
    launch(_grouped_digits, (triton.cdiv(rows, EXPAND["ROWS"]),), planes, totals, *_stored(matrix), *sizes, **EXPAND)


def embed(ids: Tensor, matrix: Grouped) -> Tensor:
    y, grid = (
        matrix.scales.new_empty(*ids.shape, matrix.columns),
        (ids.numel(), triton.cdiv(matrix.columns, 16 * packed.WORD)),
    )
    launch(
        _grouped_embed,
        grid,
        y,
        ids,
        *_stored(matrix),
        matrix.scales,
        matrix.rows,
        matrix.columns,
        *_form(matrix),
        WORDS=16,
    )
    return y
