"""Products for a few tokens, where reading the weights is the cost."""

import triton
import triton.language as tl
from torch import Tensor

from ...formats.packed import Packed
from ...formats.runs import Runs
from .elementwise import DENSE_8, GROUP, dense_operands, multipliers_at
from .launch import await_turn, launch, prefetch
from .routing import EVERY_ROW, Choice, chosen_rows
from .scalars import BLOCK, gain_of, largest_block, magnitude, nearest, scale_of
from .vectors import quantise

FUSED_WIDTH = 16384  # up to here each program quantises the input for itself, which saves a launch
THREADS = 512
DENSE = {"ROWS": 8, "BLOCKS": 4, "num_warps": 4}
AHEAD = tl.constexpr(2048)  # runs that a program asks for early, about 3 µs of the memory's work in all


@triton.jit
def rescale(sums: tl.tensor, row_scales: tl.tensor, token_scale: tl.tensor, bias: tl.tensor) -> tl.tensor:
    y = (sums.to(tl.float32) * row_scales) * token_scale
    if bias is not None:
        y += bias
    return y


@triton.jit
def store_row_sums(
    y: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    token_scale: tl.tensor,
    base: tl.tensor,
    rows: tl.tensor,
    m: tl.tensor,
    known: tl.tensor,
) -> None:
    """One token's. `rows` count from `base`."""
    row_bias = None if bias is None else tl.load(bias + base + rows, rows < m)
    result = rescale(sums, tl.load(scales + base + rows, rows < m), token_scale, row_bias)
    tl.store(y + rows, tl.where(known, result, 0.0), rows < m)


@triton.jit
def _columns(steps: tl.tensor, before: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Eight 4-bit steps [runs] to their columns [runs, 8], and the last of these."""
    odd = (steps >> 4) & 0x0F0F0F0F
    running = ((steps & 0x0F0F0F0F) + odd) * 0x01010101  # each byte: the steps so far, at an odd place
    place = tl.arange(0, 8)[None, :]
    word = tl.where(place % 2 == 0, (running - odd)[:, None], running[:, None])
    return before[:, None] + ((word >> (place // 2 * 8)) & 255), before + (running >> 24)


@triton.jit
def _fetch(
    values: tl.tensor, steps: tl.tensor, starts: tl.tensor, run: tl.tensor, last: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    inside = run < last
    places = values + run[:, None] * 16 + tl.arange(0, 8)[None, :]
    front = tl.load(places, inside[:, None], 0, eviction_policy="evict_first")
    back = tl.load(places + 8, inside[:, None], 0, eviction_policy="evict_first")
    return front, back, tl.load(steps + run, inside, 0), tl.load(starts + run, inside, 0)


@triton.jit(do_not_specialize=["m"])
def _sparse(
    x: tl.tensor,
    x_scales: tl.tensor,
    y: tl.tensor,
    values: tl.tensor,
    steps: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    routes: tl.tensor,
    chosen: tl.tensor,
    experts: tl.tensor,
    pairs_an_input: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`LANES` threads share a row, and each takes a run at a time. `x` is float32 unless `x_scales` is given."""
    token, first_row, thread = tl.program_id(1), tl.program_id(0) * ROWS, tl.arange(0, ROWS * LANES)
    source, base, known = token, 0, True
    if routes is not None:  # so the weights cannot be fetched early
        await_turn(OVERLAP)
        token = token + tl.program_id(2) * chosen
        base, known = chosen_rows(routes, token, chosen, experts, m)
        source, offsets = token // pairs_an_input, offsets + base
    run = tl.load(offsets + tl.minimum(first_row + thread // LANES, m)) + thread % LANES
    last = tl.load(offsets + tl.minimum(first_row + thread // LANES + 1, m))
    first = tl.load(offsets + first_row)
    early = tl.minimum(tl.load(offsets + tl.minimum(first_row + ROWS, m)) - first, AHEAD)
    prefetch(values + first * 16, early * 32, OVERLAP)
    prefetch(steps + first // 2 * 2, early // 2 * 16, OVERLAP)
    prefetch(starts + first // 8 * 8, early // 8 * 16, OVERLAP)
    front, back, step, start = _fetch(values, steps, starts, run, last)
    longest = tl.max(last - run)
    await_turn(OVERLAP)

    rows, x = first_row + tl.arange(0, ROWS), x + source * n
    if x_scales is None:
        vector = tl.load(x + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < n, 0.0)
        gain = gain_of(tl.max(magnitude(vector)))
        token_scale = scale_of(largest_block(vector, gain), gain)
        integers = nearest(tl.div_rn(vector, token_scale)).to(tl.int16)
    else:
        token_scale = tl.load(x_scales + source)

    sums = tl.zeros((ROWS * LANES,), tl.int64)
    for _ in range(0, longest, LANES):
        weights = tl.join(front, back)
        front_columns, middle = _columns(step.to(tl.int32), start.to(tl.int32) * 16)
        back_columns, _end = _columns((step >> 32).to(tl.int32), middle)
        columns = tl.join(front_columns, back_columns)
        run += LANES
        front, back, step, start = _fetch(values, steps, starts, run, last)  # in flight during this turn
        if x_scales is None:  # through shared memory, which serves scattered reads faster than the L1 cache
            picked = tl.gather(integers, columns.reshape(ROWS * LANES * 16), 0).reshape(ROWS * LANES, 8, 2)
        else:
            picked = tl.load(x + columns)
        sums += tl.sum(tl.sum(picked.to(tl.int32) * weights.to(tl.int32), 2), 1)
    store_row_sums(y + token * m, tl.sum(sums.reshape(ROWS, LANES), 1), scales, bias, token_scale, base, rows, m, known)


def sparse_product(x: Tensor, runs: Runs, scales: Tensor, bias: Tensor | None, choice: Choice = EVERY_ROW) -> Tensor:
    tokens, n, m = len(x) * choice.pairs_an_input, x.shape[1], len(scales) // choice.experts
    y, width, rows = x.new_empty(tokens, m), max(1024, triton.next_power_of_2(n)), 32 if m > 2048 or n < 2048 else 8
    inputs, width = ((x, None), width) if n <= FUSED_WIDTH else (quantise(x, n), 0)
    tensors = (*inputs, y, runs.values, runs.steps, runs.starts, runs.offsets, scales, bias, *choice)
    sizes = (m, n, width, rows, THREADS // rows)
    grid = (tokens,) if choice.routes is None else (choice.chosen, tokens // choice.chosen)
    launch(_sparse, (triton.cdiv(m, rows), *grid), *tensors, *sizes, num_warps=THREADS // 32, num_stages=1)
    return y


@triton.jit(do_not_specialize=["tokens", "m"])
def _dense(
    x: tl.tensor,
    x_scales: tl.tensor,
    y: tl.tensor,
    values: tl.tensor,
    multipliers: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    routes: tl.tensor,
    chosen: tl.tensor,
    experts: tl.tensor,
    pairs_an_input: tl.tensor,
    tokens: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    TAG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0) % tokens  # neighbours in time, so that the second finds the weights in the cache
    rows = (tl.program_id(0) // tokens).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    OWN: tl.constexpr = GROUP if TAG == DENSE_8 else 8  # columns in one thread's 16 bytes
    sums = tl.zeros((ROWS, BLOCKS * BLOCK // OWN), tl.int64)
    await_turn(OVERLAP)
    source, base, known = token // pairs_an_input, 0, True
    if routes is not None:
        base, known = chosen_rows(routes, token, chosen, experts, m)
    for first in range(0, n, BLOCKS * BLOCK):
        columns, own = first + tl.arange(0, BLOCKS * BLOCK)[None, :], base + rows[:, None]
        weights = tl.load(values + own * n + columns, (rows < m)[:, None] & (columns < n), 0).to(tl.int32)
        products = weights * tl.load(x + source * n + columns, columns < n, 0).to(tl.int32)
        parts = tl.sum(products.reshape(ROWS, BLOCKS * BLOCK // OWN, OWN), 2)
        if TAG == DENSE_8:
            starts = first + tl.arange(0, BLOCKS * BLOCK // OWN)[None, :] * OWN
            parts *= multipliers_at(multipliers, own, starts, n, (rows < m)[:, None] & (starts < n))
        sums += parts
    store_row_sums(y + token * m, tl.sum(sums, 1), scales, bias, tl.load(x_scales + source), base, rows, m, known)


def dense_product(x: Tensor, matrix: Packed, bias: Tensor | None, choice: Choice = EVERY_ROW) -> Tensor:
    tokens, n, m = len(x) * choice.pairs_an_input, x.shape[1], matrix.rows // choice.experts
    y = x.new_empty(tokens, m)
    tensors = (*quantise(x, n), y, *dense_operands(matrix), matrix.scales, bias, *choice)
    launch(_dense, (triton.cdiv(m, DENSE["ROWS"]) * tokens,), *tensors, tokens, m, n, matrix.TAG, **DENSE)
    return y
