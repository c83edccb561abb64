"""Products for many tokens: weights and inputs as two signed bytes each, multiplied on int8 tensor cores."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.packed import Packed
from ...formats.runs import Runs
from .elementwise import dense_integers, dense_operands
from .launch import await_turn, launch, shared_bytes
from .rows import rescale
from .scalars import digits, from_digits
from .vectors import quantise_digits

ALIGNMENT = 128  # of a row of digits
EXPANDED = 2**26  # weights that are held as dense bytes at once
EXPAND = {"ROWS": 8, "WORDS": 32, "num_warps": 8}


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    """Of 16."""
    pairs = word - ((word >> 1) & 0x5555)
    fours = (pairs & 0x3333) + ((pairs >> 2) & 0x3333)
    eights = (fours + (fours >> 4)) & 0x0F0F
    return (eights + (eights >> 8)) & 31


@triton.jit(do_not_specialize=["first_row", "m"])
def _expand(
    planes: tl.tensor,
    totals: tl.tensor,
    values: tl.tensor,
    multipliers: tl.tensor,
    mask: tl.tensor,
    offsets: tl.tensor,
    first_row: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    TAG: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes `m` rows' digits [m, 2, width], and their sums. A thread takes a word of 16 columns at a time."""
    thread, bit = tl.arange(0, ROWS * WORDS), tl.arange(0, 16)[None, :]
    local = tl.program_id(0) * ROWS + thread // WORDS
    rows, total = (first_row + local).to(tl.int64), tl.zeros((ROWS * WORDS,), tl.int32)
    await_turn(OVERLAP)
    if mask is not None:
        seen = tl.load(offsets + rows, local < m, 0) * 16
    for first in range(0, width // 16, WORDS):
        word = first + thread % WORDS
        columns = word[:, None] * 16 + bit
        if mask is None:
            present = (local < m)[:, None] & (columns < n)
            integers = dense_integers(values, multipliers, rows[:, None], columns, n, present, TAG)
        else:
            bits = tl.load(mask + rows * tl.cdiv(n, 16) + word, (local < m) & (word * 16 < n), 0).to(tl.int32) & 0xFFFF
            counts = _count_bits(bits).reshape(ROWS, WORDS)
            before = seen + (tl.cumsum(counts, 1) - counts).reshape(ROWS * WORDS)
            seen += tl.sum(counts, 1, keep_dims=True).broadcast_to(ROWS, WORDS).reshape(ROWS * WORDS)
            kept = (bits[:, None] << (31 - bit)) >> 31  # -1 or 0. A load at every column is cheaper than a branch.
            slots = (before[:, None] + kept - tl.cumsum(kept, 1)).to(tl.uint32)
            integers = tl.load(values + slots).to(tl.int32) & kept
        high, low = digits(integers)
        places, inside = planes + local[:, None] * 2 * width + columns, ((local < m) & (word * 16 < width))[:, None]
        tl.store(places, high, inside)
        tl.store(places + width, low, inside)
        total += tl.sum(integers, 1)
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tl.store(totals + own, tl.sum(total.reshape(ROWS, WORDS), 1), own < m)


@triton.jit(do_not_specialize=["tokens", "first_row", "m", "all_rows"])
def _multiply(
    x: tl.tensor,
    x_scales: tl.tensor,
    x_totals: tl.tensor,
    planes: tl.tensor,
    totals: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    first_row: tl.tensor,
    m: tl.tensor,
    all_rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One int8 product gives all four pairs of digits.

    A thread holds neighbouring columns of it, and rows that are 8 apart, so that is where the digits are put.
    """
    token_tiles = tl.cdiv(tokens, TOKENS)
    top, left = tl.program_id(0) // token_tiles * ROWS, (tl.program_id(0) % token_tiles * TOKENS).to(tl.int64)
    down, across, depth = tl.arange(0, 2 * ROWS), tl.arange(0, 2 * TOKENS), tl.arange(0, DEPTH)
    planes += (tl.minimum(top + down // 16 * 8 + down % 8, m - 1) * 2 + down // 8 % 2)[:, None] * width + depth[None, :]
    x += (tl.minimum(left + across // 2, tokens - 1) * 2 + across % 2)[None, :] * width + depth[:, None]
    products = tl.full((2 * ROWS, 2 * TOKENS), -1, tl.int32)  # from 0, the widest row of zeros would reach 2^31
    await_turn(OVERLAP)
    for first in range(0, width, DEPTH):
        products = tl.dot(tl.load(planes + first), tl.load(x + first), products, out_dtype=tl.int32)

    pairs = products.reshape(ROWS // 8, 2, 8, TOKENS, 2).permute(0, 2, 3, 1, 4)
    by_high, by_low = tl.split(pairs.reshape(ROWS, TOKENS, 2, 2))
    high, middle = tl.split(by_high)
    other_middle, low = tl.split(by_low)
    rows, token = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, TOKENS)[None, :]
    both = tl.load(totals + rows, rows < m) + tl.load(x_totals + token, token < tokens)
    sums = from_digits(high + 1, middle + other_middle + 2, low, both, width) + 1
    row_scales = tl.load(scales + first_row + rows, rows < m)
    row_bias = None if bias is None else tl.load(bias + first_row + rows, rows < m)
    result = rescale(sums, row_scales, tl.load(x_scales + token, token < tokens), row_bias)
    tl.store(y + token * all_rows + first_row + rows, result, (rows < m) & (token < tokens))


def _tile(tokens: int, device: torch.device) -> dict[str, int]:
    if tokens <= 32:
        return {"ROWS": 32, "TOKENS": 32, "DEPTH": 128, "num_warps": 4, "num_stages": 5}
    depth = 128 if shared_bytes(device) > 200_000 else 64
    return {"ROWS": 64, "TOKENS": 128, "DEPTH": depth, "num_warps": 8, "num_stages": 4}


def expand(matrix: Packed, runs: Runs | None, planes: Tensor, totals: Tensor, first: int) -> None:
    rows, _, width = planes.shape
    stored = (runs.values, None, runs.mask, runs.offsets) if runs else (*dense_operands(matrix), None, None)
    sizes = (first, rows, matrix.columns, width, matrix.TAG)
    launch(_expand, (triton.cdiv(rows, EXPAND["ROWS"]),), planes, totals, *stored, *sizes, **EXPAND)


def product(x: Tensor, matrix: Packed, expand: Callable[[Tensor, Tensor, int], None], bias: Tensor | None) -> Tensor:
    """`expand` writes the digits and the sums of some rows, from the one that it is given."""
    (tokens, n), m = x.shape, matrix.rows
    width, tile = triton.cdiv(n, ALIGNMENT) * ALIGNMENT, _tile(tokens, x.device)
    y, inputs, step = x.new_empty(tokens, m), quantise_digits(x, width), EXPANDED // width // 128 * 128
    for first in range(0, m, step):
        rows = min(step, m - first)
        weights = x.new_empty(rows, 2, width, dtype=torch.int8), x.new_empty(rows, dtype=torch.int32)
        expand(*weights, first)
        grid = (triton.cdiv(rows, tile["ROWS"]) * triton.cdiv(tokens, tile["TOKENS"]),)
        launch(_multiply, grid, *inputs, *weights, matrix.scales, bias, y, tokens, first, rows, m, width, **tile)
    return y
