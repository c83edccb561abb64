"""The pieces of arithmetic.py that several kernels share. Triton's own `/`, `sqrt` and `exp` are approximate."""

import triton
import triton.language as tl

from ... import arithmetic

BLOCK = tl.constexpr(arithmetic.BLOCK)
BLOCK_NORM = tl.constexpr(arithmetic.BLOCK_NORM)
PEAK = tl.constexpr(arithmetic.PEAK)
PEAK_FLOOR = tl.constexpr(arithmetic.PEAK_FLOOR)
TINY = tl.constexpr(arithmetic.TINY)
EXP_FLOOR = tl.constexpr(arithmetic.EXP_FLOOR)
LOG2_E = tl.constexpr(arithmetic.LOG2_E)
LN2_HIGH = tl.constexpr(arithmetic.LN2_HIGH)
LN2_LOW = tl.constexpr(arithmetic.LN2_LOW)
FIXED_ONE = tl.constexpr(arithmetic.FIXED_ONE)
EXP_TERMS = tl.constexpr(tuple(arithmetic.EXP_TERMS))


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """Rounds half to even, to int32, below 2^22: adding 1.5 × 2^23 leaves the integer in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def at_least(x: tl.tensor, floor: tl.constexpr) -> tl.tensor:
    """Unlike `tl.maximum`, it keeps a NaN."""
    return tl.where(x < floor, floor, x)


@triton.jit
def flush(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < TINY, 0.0, x)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """Integers in the order of |x|, with NaN on top, so that a maximum does not hide one."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def gain_of(largest_magnitude: tl.tensor) -> tl.tensor:
    return tl.div_rn(PEAK, at_least(largest_magnitude.to(tl.float32, bitcast=True), PEAK_FLOOR))


@triton.jit
def squares(x: tl.tensor, gain: tl.tensor) -> tl.tensor:
    coarse = nearest(x * gain).to(tl.int64)
    return coarse * coarse


@triton.jit
def largest_block(x: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """The largest sum of squares among the blocks of a flat `x`."""
    return tl.max(tl.sum(squares(x, gain).reshape(x.shape[0] // BLOCK, BLOCK), 1))


@triton.jit
def scale_of(block_squares: tl.tensor, gain: tl.tensor) -> tl.tensor:
    root = tl.sqrt_rn(at_least(block_squares.to(tl.float32), PEAK * PEAK))
    return tl.div_rn(tl.div_rn(root, gain), BLOCK_NORM)


@triton.jit
def polynomial(x: tl.tensor, terms: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    total = x * terms[count - 1] + terms[count - 2]
    for place in tl.static_range(count - 3, -1, -1):
        total = total * x + terms[place]
    return total


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    clamped = at_least(x, EXP_FLOOR)
    halvings = nearest(clamped * LOG2_E)
    k = halvings.to(tl.float32)
    rest = (clamped - k * LN2_HIGH) - k * LN2_LOW
    power = ((halvings + 127) << 23).to(tl.float32, bitcast=True)
    return tl.where(x < EXP_FLOOR, 0.0, polynomial(rest, EXP_TERMS, 7) * power)


@triton.jit
def capped(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    e = exp(tl.div_rn(tl.abs(x), limit) * -2.0)
    size = tl.div_rn(1.0 - e, e + 1.0) * limit
    return flush(tl.where(x < 0, -size, size))


@triton.jit
def round_positive(x: tl.tensor) -> tl.tensor:
    """From 2^23 on, a float32 is whole already."""
    return tl.where(x < 8388608.0, (x + 8388608.0) - 8388608.0, x).to(tl.int32)


@triton.jit
def digits(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Signed bytes for tensor cores: x = 256 × high + low + 128. Without the 128, int16 would not fit."""
    return (x >> 8).to(tl.int8), (x ^ 128).to(tl.int8)


@triton.jit
def from_digits(high: tl.tensor, middle: tl.tensor, low: tl.tensor, totals: tl.tensor, length: tl.tensor) -> tl.tensor:
    """A dot product in int64, from those of its `digits` and from the sum of both vectors' entries."""
    return (high.to(tl.int64) << 16) + (middle.to(tl.int64) << 8) + low + ((totals.to(tl.int64) - 128 * length) << 7)
