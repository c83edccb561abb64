"""Attention in four kernels: store, scores, probabilities, and their product with the values.

The arithmetic allows no running rescale, so scores pass through memory. That also spreads one query's keys over
the whole GPU. The kernels find the cache and its pages through tensors, so one CUDA graph serves any cache.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ... import arithmetic, paging
from ... import slots as layout
from ...arithmetic import Scoring
from ...cache import KVCache
from ...paging import Home, Paging
from ...slots import Slots
from .launch import await_turn, launch
from .scalars import (
    FIXED_ONE,
    TINY,
    at_least,
    capped,
    digits,
    exp,
    from_digits,
    gain_of,
    magnitude,
    nearest,
    round_positive,
    scale_of,
    squares,
)

PAGE, HEADER = tl.constexpr(paging.PAGE), tl.constexpr(layout.HEADER)
PROBABILITY_SUM = tl.constexpr(arithmetic.PROBABILITY_SUM)
SCORES = 2**26  # held at once


@triton.jit
def _head(state: tl.tensor, head: tl.tensor, side: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A head's integers and scales; `head` counts through the layers too. Side 0 is keys and 1 values."""
    first = (head.to(tl.int64) * 2 + side) * tl.load(state)
    integers = tl.load(state + 1).to(tl.pointer_type(tl.int16)) + first * ((DIM + 15) // 16 * 16)
    return tl.multiple_of(integers, 16), tl.load(state + 2).to(tl.pointer_type(tl.float32)) + first


@triton.jit
def _page_start(sequence: tl.tensor, token: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """The first slot of each token's page. `sequence` points to a row of `Slots.table`."""
    return tl.load(sequence + HEADER + token // PAGE, inside, 0) * PAGE


@triton.jit
def _key_places(start: tl.tensor, token: tl.tensor, dim: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """As `KVCache._places`."""
    return start * ((DIM + 15) // 16 * 16) + (dim // 2 * 2 * PAGE + token % PAGE * 2 + dim % 2)


@triton.jit
def _value_places(start: tl.tensor, token: tl.tensor, dim: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return start * ((DIM + 15) // 16 * 16) + ((token % PAGE // 2 * ((DIM + 15) // 16 * 16) + dim) * 2 + token % 2)


@triton.jit
def _quantise_heads(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """[heads, dim] to int32, and scales [heads, 1]."""
    gain = gain_of(tl.max(magnitude(x), 1, keep_dims=True))
    scale = scale_of(tl.sum(squares(x, gain), 1, keep_dims=True), gain)
    return nearest(tl.div_rn(x, scale)), scale


@triton.jit(do_not_specialize=["table_width", "first_head", "tokens", "kv_heads"])
def _store(
    k: tl.tensor,
    v: tl.tensor,
    state: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    first_head: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tiles, side = tl.cdiv(tokens, TOKENS), tl.program_id(1)
    head, token = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TOKENS + tl.arange(0, TOKENS)[:, None]
    dim = tl.arange(0, WIDE)[None, :]
    inside = (token < tokens) & (dim < DIM)
    source = (((head // kv_heads).to(tl.int64) * tokens + token) * kv_heads + head % kv_heads) * DIM + dim
    await_turn(OVERLAP)
    rounded, scale = _quantise_heads(tl.load(tl.where(side == 0, k, v) + source, inside, 0.0))
    integers, scales = _head(state, first_head + head % kv_heads, side, DIM)
    sequence = table + head // kv_heads * table_width
    place = tl.load(sequence + 2).to(tl.int32) - tokens + token
    start = _page_start(sequence, place, token < tokens)
    places = tl.where(side == 0, _key_places(start, place, dim, DIM), _value_places(start, place, dim, DIM))
    tl.store(integers + places, rounded.to(tl.int16), inside)
    tl.store(scales + start + place % PAGE, scale, token < tokens)


@triton.jit
def _tile(
    table: tl.tensor,
    table_width: tl.tensor,
    skip: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    kv_heads: tl.tensor,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence and head, its rows [ROWS, 1], how many keys each may see, and the most that any may.

    A head of keys has `rows` rows: each query, for each of the `group` heads that share it. The first query is
    `skip` tokens before its sequence's end.
    """
    await_turn(OVERLAP)
    tiles = tl.cdiv(rows, ROWS)
    head, first = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * ROWS
    sequence, row = table + head // kv_heads * table_width, first + tl.arange(0, ROWS)[:, None]
    past = tl.load(sequence + 2).to(tl.int32) - skip
    most = past + (tl.minimum(first + ROWS, rows) - 1) // group + 1
    return sequence, head, row, tl.where(row < rows, past + row // group + 1, 0), most


@triton.jit
def _query_places(head: tl.tensor, row: tl.tensor, rows: tl.tensor, group: tl.tensor, kv_heads: tl.tensor) -> tl.tensor:
    """In [batch, queries, heads]."""
    return ((head // kv_heads * (rows // group) + row // group) * kv_heads + head % kv_heads) * group + row % group


_varying = triton.jit(do_not_specialize=["table_width", "first_head", "skip", "rows", "group", "kv_heads", "mask_keys"])


@_varying
def _scores(
    scores: tl.tensor,
    q: tl.tensor,
    cap: tl.tensor,
    state: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    first_head: tl.tensor,
    skip: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    kv_heads: tl.tensor,
    stride: tl.tensor,
    DIM: tl.constexpr,
    WIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    sequence, head, row, seen, most = _tile(table, table_width, skip, rows, group, kv_heads, ROWS, OVERLAP)
    if tl.program_id(1) * KEYS < most:
        key, dim = tl.program_id(1) * KEYS + tl.arange(0, KEYS)[None, :], tl.arange(0, WIDE)
        integers, scales = _head(state, first_head + head % kv_heads, 0, DIM)
        start, inside = _page_start(sequence, key, key < most), (key < most) & (dim < DIM)[:, None]
        k = tl.load(integers + _key_places(start, key, dim[:, None], DIM), inside, 0).to(tl.int32)
        places = _query_places(head, row, rows, group, kv_heads) * DIM + dim[None, :]
        query, scale = _quantise_heads(tl.load(q + places, (row < rows) & (dim < DIM)[None, :], 0.0))
        q_high, q_low = digits(query)
        k_high, k_low = digits(k)
        high, low = tl.dot(q_high, k_high, out_dtype=tl.int32), tl.dot(q_low, k_low, out_dtype=tl.int32)
        middle = tl.dot(q_high, k_low, tl.dot(q_low, k_high, out_dtype=tl.int32), out_dtype=tl.int32)
        both = tl.sum(query, 1, keep_dims=True) + tl.sum(k, 0, keep_dims=True)
        sums = from_digits(high, middle, low, both, WIDE).to(tl.float32)
        scale = tl.div_rn(scale, tl.sqrt_rn(tl.full((), DIM, tl.float32)))
        result = (sums * tl.load(scales + start + key % PAGE, key < most, 0.0)) * scale
        if cap is not None:
            result = capped(result, tl.load(cap))
        tl.store(scores + (head * rows + row) * stride + key, result, key < seen)


@triton.jit
def _first_seen(mask: tl.tensor, seen: tl.tensor, most: tl.tensor, window: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The first key in each row's window, which counts real tokens only. `mask` points to the first KEYS."""
    keys, left = tl.arange(0, KEYS)[None, :], tl.zeros_like(seen) - window
    for first in range(0, most, KEYS):
        real = tl.load(mask + first, first + keys < most, 0) != 0
        left += tl.sum((real & (first + keys < seen)).to(tl.int32), 1, keep_dims=True)
    start = tl.zeros_like(seen)
    for first in range(0, most, KEYS):
        counted = (tl.load(mask + first, first + keys < most, 0) != 0).to(tl.int32)
        start += tl.sum((tl.cumsum(counted, 1) <= left).to(tl.int32), 1, keep_dims=True)
        left -= tl.sum(counted, 1, keep_dims=True)
    return start


@triton.jit
def _fixed_sum(parts: tl.tensor) -> tl.tensor:
    return at_least(tl.sum(parts, 1, keep_dims=True).to(tl.float32), 1.0)


@_varying
def _probabilities(
    scores: tl.tensor,
    factors: tl.tensor,
    mask: tl.tensor,
    mask_keys: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    state: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    first_head: tl.tensor,
    skip: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    kv_heads: tl.tensor,
    stride: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Overwrites the scores with integers, and gives each row's factor back to floats."""
    sequence, head, row, seen, most = _tile(table, table_width, skip, rows, group, kv_heads, ROWS, OVERLAP)
    _integers, v_scales = _head(state, first_head + head % kv_heads, 1, DIM)
    keys = tl.arange(0, KEYS)[None, :]
    scores += (head * rows + row) * stride + keys
    mask += head // kv_heads * mask_keys + tl.load(sequence + 3) + keys
    start = 0 if window is None else _first_seen(mask, seen, most, window, KEYS)

    tops = tl.full((ROWS, KEYS), float("-inf"), tl.float32)
    for first in range(0, most, KEYS):
        real = tl.load(mask + first, first + keys < most, 0) != 0
        visible = (first + keys >= start) & (first + keys < seen) & real
        tops = tl.maximum(tops, tl.where(visible, tl.load(scores + first, first + keys < seen), float("-inf")))
    top = tl.max(tops, 1, keep_dims=True)

    peaks, parts = tl.zeros((ROWS, KEYS), tl.int32), tl.zeros((ROWS, KEYS), tl.int64)
    if sinks is not None:
        sink = tl.load(sinks + head % kv_heads * group + row % group)
        top = tl.maximum(top, sink)
        parts += tl.where(keys == 0, round_positive(exp(sink - top) * FIXED_ONE), 0)
    for first in range(0, most, KEYS):
        real = tl.load(mask + first, first + keys < most, 0) != 0
        visible = (first + keys >= start) & (first + keys < seen) & real
        e = tl.where(visible, exp(tl.where(visible, tl.load(scores + first, first + keys < seen) - top, 0.0)), 0.0)
        slots = _page_start(sequence, first + keys, first + keys < most) + keys % PAGE
        weights = tl.where(visible, e * tl.load(v_scales + slots, first + keys < most, 0.0), 0.0)
        peaks, parts = tl.maximum(peaks, magnitude(weights)), parts + round_positive(e * FIXED_ONE)
        tl.debug_barrier()  # several threads may have read one score
        tl.store(scores + first, weights, first + keys < seen)
    peak = at_least(tl.max(peaks, 1, keep_dims=True).to(tl.float32, bitcast=True), TINY)
    gain, denominator = tl.div_rn(FIXED_ONE, peak), _fixed_sum(parts)
    tl.debug_barrier()

    parts = tl.zeros((ROWS, KEYS), tl.int64)
    for first in range(0, most, KEYS):
        parts += round_positive(tl.load(scores + first, first + keys < seen, 0.0) * gain)
    ratio = tl.div_rn(PROBABILITY_SUM, _fixed_sum(parts))

    for first in range(0, most, KEYS):
        whole = round_positive((tl.load(scores + first, first + keys < seen, 0.0) * gain) * ratio)
        tl.debug_barrier()
        tl.store(scores + first, whole.to(tl.float32, bitcast=True), first + keys < seen)
    tl.store(factors + head * rows + row, tl.div_rn(tl.div_rn(peak, ratio), denominator), row < rows)


@_varying
def _mix(
    probabilities: tl.tensor,
    factors: tl.tensor,
    y: tl.tensor,
    state: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    first_head: tl.tensor,
    skip: tl.tensor,
    rows: tl.tensor,
    group: tl.tensor,
    kv_heads: tl.tensor,
    stride: tl.tensor,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A probability is four digits of 7 bits, which go through the tensor cores as four rows."""
    sequence, head, row, seen, most = _tile(table, table_width, skip, rows, group, kv_heads, ROWS, OVERLAP)
    integers, _scales = _head(state, first_head + head % kv_heads, 1, DIM)
    dim, shifts = tl.program_id(1) * DIMS + tl.arange(0, DIMS)[None, :], tl.arange(0, 4)[:, None, None] * 7
    sums, totals = tl.zeros((4 * ROWS, DIMS), tl.int64), tl.zeros((ROWS, KEYS), tl.int32)
    for first in range(0, most, KEYS):  # over at most 256 keys, int32 holds the sum of both products
        key = first + tl.arange(0, KEYS)
        whole = tl.load(probabilities + (head * rows + row) * stride + key[None, :], key[None, :] < seen, 0)
        stacked = ((whole[None, :, :] >> shifts) & 127).to(tl.int8).reshape(4 * ROWS, KEYS)
        start = _page_start(sequence, key, key < most)[:, None]
        v = tl.load(integers + _value_places(start, key[:, None], dim, DIM), (key < most)[:, None] & (dim < DIM), 0)
        v_high, v_low = digits(v.to(tl.int32))
        sums += (tl.dot(stacked, v_high, out_dtype=tl.int32) << 8) + tl.dot(stacked, v_low, out_dtype=tl.int32)
        totals += whole
    exact = tl.sum(sums.reshape(4, ROWS, DIMS) << shifts, 0) + (tl.sum(totals, 1, keep_dims=True).to(tl.int64) << 7)
    result = exact.to(tl.float32) * tl.load(factors + head * rows + row, row < rows)
    tl.store(y + _query_places(head, row, rows, group, kv_heads) * DIM + dim, result, (row < rows) & (dim < DIM))


@triton.jit(do_not_specialize=["capacity"])
def _describe(
    state: tl.tensor, capacity: tl.tensor, integers: tl.tensor, scales: tl.tensor, OVERLAP: tl.constexpr
) -> None:
    """A kernel, because a caller's own CUDA graph could not replay a copy from a temporary on the host."""
    await_turn(OVERLAP)
    tl.store(state, capacity)
    tl.store(state + 1, integers.to(tl.int64))
    tl.store(state + 2, scales.to(tl.int64))


def device_table(slots: Slots) -> Tensor:
    """`slots.table` as [groups, sequences, width]. A regular one is made in place, as `state` is."""
    device, shape = slots.cache.scales.device, (len(slots.cache.paging.slides), len(slots.spans), -1)
    if not slots.regular:
        return torch.frombuffer(slots.table, dtype=torch.int64).view(shape).to(device, non_blocking=True)
    pages = torch.arange(slots.cache.capacity // paging.PAGE, device=device).view(shape)
    return pad(pad(pages, (1, 0)), (layout.HEADER - 1, 0), value=slots.keys)  # only the length and `skipped` are read


class DeviceSlots(NamedTuple):
    """`Slots` as the kernels find them, for sequences that each add as many tokens. `mask` may be wider than all."""

    state: Tensor  # int64: the cache's capacity, and the addresses of its integers and scales
    table: Tensor
    kv_heads: int
    head_dim: int
    paging: Paging

    @classmethod
    def of(cls, cache: KVCache, table: Tensor) -> Self:
        return cls(table.new_empty(3), table, cache.kv_heads, cache.head_dim, cache.paging).pointed_at(cache)

    def pointed_at(self, cache: KVCache) -> Self:
        launch(_describe, (1,), self.state, cache.capacity, cache.integers, cache.scales, num_warps=1)
        return self

    def _place(self, home: Home) -> tuple[Tensor, Tensor, int, int]:
        return self.state, self.table[home.group], self.table.shape[2], home.row * self.kv_heads

    @property
    def _held(self) -> int:
        return (self.table.shape[2] - layout.HEADER) * paging.PAGE

    @property
    def _wide(self) -> int:
        return max(32, triton.next_power_of_2(self.head_dim))

    def attend(self, home: Home, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
        """Adds k and v. The queries are their last tokens."""
        batch, tokens, _ = k.shape
        grid, sizes = (batch * self.kv_heads * triton.cdiv(tokens, 8), 2), (tokens, self.kv_heads)
        launch(_store, grid, k, v, *self._place(home), *sizes, DIM=self.head_dim, WIDE=self._wide, TOKENS=8)
        step = max(1, SCORES // (batch * q.shape[2] // self.head_dim * self._held))
        parts = [
            self._attend(home, q[:, first : first + step].contiguous(), mask, scoring, q.shape[1] - first)
            for first in range(0, q.shape[1], step)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _attend(self, home: Home, q: Tensor, mask: Tensor, scoring: Scoring, skip: int) -> Tensor:
        (batch, queries, width), dim, keys = q.shape, self.head_dim, self._held
        heads, group = batch * self.kv_heads, width // dim // self.kv_heads
        rows = queries * group
        scores, factors, y = q.new_empty(heads, rows, keys), q.new_empty(heads, rows), torch.empty_like(q)
        shared = (*self._place(home), skip, rows, group, self.kv_heads, keys)
        few = rows <= 16

        tile = 16 if few or dim > 128 else 64
        grid = (heads * triton.cdiv(rows, tile), triton.cdiv(keys, 64))
        launch(
            _scores, grid, scores, q, scoring.cap, *shared, DIM=dim, WIDE=self._wide, ROWS=tile, KEYS=64, num_warps=8
        )
        tile, chunk = (1, 2048) if few else (16, 128)
        tensors = (scores, factors, mask, mask.shape[1], scoring.window, scoring.sinks)
        launch(_probabilities, (heads * triton.cdiv(rows, tile),), *tensors, *shared, dim, tile, chunk, num_warps=8)
        tile, dims, chunk = (4, 16, 256) if few else (16, min(self._wide, 64), 64)
        grid = (heads * triton.cdiv(rows, tile), triton.cdiv(dim, dims))
        launch(_mix, grid, scores.view(torch.int32), factors, y, *shared, dim, dims, tile, chunk)
        return y
