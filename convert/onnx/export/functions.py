"""The specification in standard ONNX operators. The capitalised functions become the model's local ones.

ONNX Runtime rewrites graphs without regard to rounding. So nothing here is 1/x times y, a scalar multiplied into a
MatMul, or two Casts in a row. Its fastest integer product is of uint8 by int8, which on AVX2 saturates unless the
uint8 stay within 128.
"""

import math
from collections.abc import Callable

import numpy as np

from ....sparse_ops import arithmetic as spec
from ....sparse_ops import byte_rule
from .writer import Name, Writer

LAST = [-1]
DIGIT_ZERO = np.uint8(64)


def _flush(g: Writer, x: Name) -> Name:
    """A product with 0 or 1 takes less time than a Where, as a Clip takes less than a Max."""
    return x - x * (g.Abs(x) < spec.TINY).to(np.float32)


def _round(x: Name) -> Name:
    """Of magnitudes up to 2^22. Two additions take less time than a Round, but give no -0."""
    return (x + 1.5 * 2.0**23) - 1.5 * 2.0**23


def _sqrt(g: Writer, x: Name) -> Name:
    return g.Sqrt(x.to(np.float64)).to(np.float32)


def _polynomial(x: Name, terms: list[float], dtype: type) -> Name:
    total = x * dtype(terms[-1]) + dtype(terms[-2])
    for term in reversed(terms[:-2]):
        total = total * x + dtype(term)
    return total


def _exp(g: Writer, x: Name) -> Name:
    clamped = g.Clip(x, spec.EXP_FLOOR)
    k = _round(clamped * spec.LOG2_E)
    rest = (clamped - k * spec.LN2_HIGH) - k * spec.LN2_LOW
    # The mask changes nothing but a NaN's index, which would stop the session.
    places = g.Reshape(g.BitwiseAnd(g.Neg(k).to(np.int32), np.int32(63)), LAST)
    power = g.Reshape(g.GatherElements(np.resize(np.array(spec.HALVINGS, np.float32), 64), places), g.Shape(x))
    return (_polynomial(rest, spec.EXP_TERMS, np.float32) * power) * g.LessOrEqual(spec.EXP_FLOOR, x).to(np.float32)


def _peak_gain(g: Writer, x: Name) -> Name:
    return spec.PEAK / g.Clip(g.ReduceMax(g.Abs(x), LAST), spec.PEAK_FLOOR)


def _coarse(g: Writer, x: Name) -> tuple[Name, Name]:
    gain = _peak_gain(g, x)
    return _round(x * gain).to(np.float64), gain


def _round_to_norm(g: Writer, x: Name, total: Name, gain: Name) -> tuple[Name, Name]:
    scale = _sqrt(g, g.Clip(total.to(np.float32), spec.PEAK**2)) / gain / spec.BLOCK_NORM
    return _round(x / scale), scale


def _integer_product(g: Writer, a: Name, b: Name, across: bool = False) -> Name:
    """[batch, heads, group, queries, n] by [batch, heads, n, m], or by its transpose, as one product for each head."""
    rows, b = g.Reshape(a, g.Concat([0, 0, -1], g.Shape(a, start=-1), axis=0)), b.to(np.float64)
    if across:  # The Reshape keeps the Transpose out of the MatMul: ONNX Runtime 1.22 would fuse them, and then fail.
        columns = g.Reshape(g.Transpose(rows, perm=[0, 1, 3, 2]), [0, 0, 0, -1])
        sums = g.Transpose(g.MatMul(b, columns.to(np.float64)).to(np.float32), perm=[0, 1, 3, 2])
    else:
        sums = g.MatMul(rows.to(np.float64), b).to(np.float32)
    return g.Reshape(sums, g.Concat(g.Shape(a, end=-1), LAST, axis=0))


def _split_heads(g: Writer, x: Name, head_dim: Name) -> Name:
    return g.Reshape(x, g.Concat([0, 0, -1], head_dim, axis=0))


def Digits(g: Writer, x: Name) -> tuple[Name, Name, Name]:
    """[batch, tokens, n] to its integers' three digits of 7 bits, [batch, tokens, 3, n], which run from -64 and have 64
    added. Then what the 128 that a weight's low byte lacks adds to each sum, and the scale."""
    coarse, gain = _coarse(g, x)
    padding = g.Mod(g.Neg(g.Shape(x, start=-1)), spec.BLOCK)
    blocks = g.Reshape(g.Pad(coarse, g.Concat([0] * 5, padding, axis=0)), [0, 0, -1, spec.BLOCK])
    integers, scale = _round_to_norm(g, x, g.ReduceMax(g.ReduceSumSquare(blocks, LAST, keepdims=0), LAST), gain)
    shifted = g.Unsqueeze(integers + 64.0 * (1 + 2**7 + 2**14), [2]) * np.array([[1], [2**-7], [2**-14]], "f4")
    digits = g.BitwiseAnd(shifted.to(np.int32), np.int32(127)).to(np.uint8)
    return digits, g.ReduceSum(integers.to(np.float64), LAST) * np.float64(128), scale


def Linear(g: Writer, digits: Name, extra: Name, token_scale: Name, high: Name, low: Name, row_scales: Name) -> Name:
    """A weight is `256 · high + low + 128`. Both are int8 [columns, rows]."""
    parts = g.Concat(*(g.MatMulInteger(digits, plane, DIGIT_ZERO) for plane in (low, high)), axis=2)
    places = np.array([2.0 ** (byte + digit) for byte in (0, 8) for digit in (0, 7, 14)])
    return ((g.MatMul(places, parts.to(np.float64)) + extra).to(np.float32) * row_scales) * token_scale


def Lookup(g: Writer, ids: Name, high: Name, low: Name, scales: Name) -> Name:
    upper, lower = (g.Gather(plane, ids, axis=1).to(np.float32) for plane in (high, low))
    integers = g.Transpose(upper * 256.0 + lower + 128.0, perm=[1, 2, 0])
    return integers * g.Unsqueeze(g.Gather(scales, ids), LAST)


def Later(g: Writer, turn: Name) -> Name:
    """The same float 0, which ONNX Runtime knows to be a constant only one pass of its optimiser later.

    It frees what it has folded only between passes, so weights that are all expanded in one take 30 times their size.
    It removes a Dropout that does nothing once no node reads its mask, and the last that does goes with the If.
    """
    same, mask = g.Dropout(turn, outputs=2)
    return same * g.choice(g.Equal(turn, 0.0), turn, mask)


def Codes(g: Writer, codes: Name, turn: Name) -> Name:
    """int8 as int32, but not before its turn."""
    return g.BitwiseXor(codes, turn.to(np.int8)).to(np.int32)


def SparseCodes(g: Writer, values: Name, mask: Name, shape: Name, turn: Name) -> Name:
    """The same from a 0 and then those that are not 0. Bit i of the int8 mask's bytes is for the i-th eighth."""
    bits = g.BitwiseAnd(g.BitwiseXor(mask, turn.to(np.int8)), np.uint8(1 << np.arange(8)[:, None]).view(np.int8))
    kept = g.Reshape(bits.to(np.bool_), LAST).to(np.int32)
    return g.Reshape(g.Gather(values, g.CumSum(kept, 0) * kept), shape).to(np.int32)


def Planes(g: Writer, levels: Name, multipliers: Name, gain: Name, offsets: Name, shape: Name) -> tuple[Name, Name]:
    """`Linear`'s from a format's `Narrow`. Levels are [..., groups, group, rows], and the others broadcast."""
    rest = (offsets.to(np.int32) + np.int32(2**15)) * np.int32(2**15) + np.int32(2**14)
    unsigned = (levels * (multipliers.to(np.int32) * gain) + rest) / np.int32(2**15)
    high, low = (g.BitwiseXor(x.to(np.int8), np.int8(-128)) for x in (unsigned / np.int32(256), unsigned))
    return g.Reshape(high, shape), g.Reshape(low, shape)


def _hadamard(g: Writer, x: Name) -> Name:
    """In float64, since a GPU may round the operands of a float32 product."""
    runs = g.Reshape(x, [0, 0, -1, byte_rule.RUN]).to(np.float64)
    signs = g.Identity(np.array(byte_rule.signs(), np.int8)).to(np.float64)
    return g.Reshape(g.MatMul(runs, signs), [0, 0, -1]).to(np.float32)


def QuantiseBytes(g: Writer, x: Name, column_scales: Name) -> tuple[Name, Name]:
    """[batch, tokens, n] to its integers' positive and negative parts, [batch, tokens, 2, padded n], and the scale."""
    scaled = x * column_scales
    gain = _peak_gain(g, scaled)
    padding = g.Concat([0] * 5, g.Mod(g.Neg(g.Shape(column_scales)), byte_rule.RUN), axis=0)
    mixed = _hadamard(g, g.Pad(_round(scaled * gain), padding))
    step = g.Clip(g.ReduceMax(g.Abs(mixed), LAST), spec.PEAK) / byte_rule.LARGEST
    return g.Relu(g.Unsqueeze(_round(mixed / step), [2]) * np.array([[1], [-1]], "f4")).to(np.uint8), step / gain


def ByteLinear(g: Writer, x: Name, token_scale: Name, weights: Name, row_scales: Name) -> Name:
    """`weights` is int8 [padded columns, rows]."""
    both = g.MatMulInteger(x, weights)
    return ((g.Gather(both, 0, axis=2) - g.Gather(both, 1, axis=2)).to(np.float32) * row_scales) * token_scale


def ByteEmbed(g: Writer, ids: Name, weights: Name, row_scales: Name, column_scales: Name) -> Name:
    integers = g.Transpose(g.Gather(weights, ids, axis=1).to(np.float32), perm=[1, 2, 0])
    mixed = g.Slice(_hadamard(g, integers), [0], g.Shape(column_scales), LAST)
    return _flush(g, (mixed * g.Unsqueeze(g.Gather(row_scales, ids), LAST)) * column_scales)


def RMSNorm(g: Writer, x: Name, weight: Name, eps: Name) -> Name:
    coarse, gain = _coarse(g, x)
    mean = g.ReduceSumSquare(coarse, LAST).to(np.float32) / g.Shape(weight).to(np.float32) / gain / gain
    return _flush(g, x / _sqrt(g, mean + eps) * weight)


def HeadNorm(g: Writer, x: Name, weight: Name, eps: Name) -> Name:
    return g.Reshape(RMSNorm(g, _split_heads(g, x, g.Shape(weight)), weight, eps), [0, 0, -1])


def Residual(g: Writer, a: Name, b: Name) -> Name:
    return _flush(g, a + b)


def _gated(g: Writer, x: Name, z: Name, up: Name) -> Name:
    e, below = _exp(g, g.Neg(g.Abs(z))), (z < 0.0).to(np.float32)
    return _flush(g, x * (e * below + g.Sub(1.0, below)) / (e + 1.0) * up)


def Gate(g: Writer, x: Name, up: Name) -> Name:
    return _gated(g, x, x, up)


def _at_most(g: Writer, x: Name, limit: Name) -> Name:
    return g.Where(limit < x, limit, x)


def CurvedGate(g: Writer, x: Name, up: Name, curve: Name) -> Name:
    slope, cubic, limit, shift = g.Split(curve, num_outputs=4, outputs=4)
    x, up, lowest = _at_most(g, x, limit), _at_most(g, up, limit), g.Neg(limit)
    z, up = (x * x * cubic + slope) * x, g.Where(up < lowest, lowest, up) + shift
    return _gated(g, x, z, up)


def Scale(g: Writer, x: Name, factor: Name) -> Name:
    return _flush(g, x * factor)


def Cap(g: Writer, x: Name, limit: Name) -> Name:
    e = _exp(g, g.Abs(x) / limit * -2.0)
    size = g.Sub(1.0, e) / (e + 1.0) * limit
    return _flush(g, g.Where(x < 0.0, g.Neg(size), size))


def Rotary(g: Writer, positions: Name, frequencies: Name, amplitude: Name) -> Name:
    turns = (g.Unsqueeze(positions.to(np.float32), LAST) * frequencies).to(np.float64) * np.float64(1 / spec.TURN)
    angle = (turns - g.Round(turns)) * np.float64(spec.TURN)
    cos, sin = (_polynomial(angle * angle, terms, np.float64) for terms in (spec.COS_TERMS, spec.SIN_TERMS))
    return _flush(g, g.Concat(cos, sin * angle, axis=-1).to(np.float32) * amplitude)


def Rotate(g: Writer, x: Name, cos_sin: Name) -> Name:
    heads = _split_heads(g, x, g.Shape(cos_sin, start=-1))
    (first, second), (cos, sin) = (
        g.Split(value, axis=-1, num_outputs=2, outputs=2) for value in (heads, g.Unsqueeze(cos_sin, [2]))
    )
    turned = g.Concat(first * cos - second * sin, second * cos + first * sin, axis=-1)
    return g.Reshape(_flush(g, turned), [0, 0, -1])


def RotatePart(g: Writer, x: Name, cos_sin: Name, head_dim: Name) -> Name:
    heads, turned = _split_heads(g, x, head_dim), g.Shape(cos_sin, start=-1)
    start = Rotate(g, g.Reshape(g.Slice(heads, [0], turned, LAST), [0, 0, -1]), cos_sin)
    rest = _flush(g, g.Slice(heads, turned, head_dim, LAST))
    return g.Reshape(g.Concat(_split_heads(g, start, turned), rest, axis=-1), [0, 0, -1])


def Heads(g: Writer, x: Name, head_dim: Name) -> Name:
    """[batch, tokens, heads * dim] to [batch, heads, tokens, dim]."""
    return g.Transpose(_split_heads(g, x, head_dim), perm=[0, 2, 1, 3])


def _fixed_sum(g: Writer, x: Name) -> Name:
    return g.Clip(g.ReduceSum(g.Round(x).to(np.float64), LAST).to(np.float32), 1.0)


def _attend(
    g: Writer, q: Name, k: Name, v: Name, real: Callable[[], Name], sinks: Name | None = None, cap: Name | None = None
) -> Name:
    """`real()` says which keys a query may see, but for those after it."""

    def quantise(x: Name) -> tuple[Name, Name]:
        coarse, gain = _coarse(g, x)
        return _round_to_norm(g, x, g.ReduceSumSquare(coarse, LAST), gain)

    def across(scales: Name) -> Name:
        return g.Reshape(scales, [0, 0, 1, 1, -1])

    queries, keys = (g.Gather(g.Shape(x), 2) for x in (q, k))
    causal = g.Range(0, keys, 1) <= g.Unsqueeze(g.Range(keys - queries, keys, 1), LAST)
    visible = causal & real()
    grouped = g.Concat(g.Shape(k, end=2), LAST, g.Shape(q, start=2), axis=0)
    root = _sqrt(g, g.Max(g.Shape(q, start=-1).to(np.float32), 1.0))
    (q, q_scale), (k, k_scale), (v, v_scale) = map(quantise, (g.Reshape(q, grouped), k, v))

    scores = (_integer_product(g, q, k, across=True) * across(k_scale)) * (q_scale / root)
    scores = scores if cap is None else Cap(g, scores, cap)
    scores = g.Where(visible, scores, -math.inf)
    top = g.Clip(g.ReduceMax(scores, LAST), float(np.finfo(np.float32).min))  # finite, also where no key is seen
    if sinks is not None:
        sinks = g.Reshape(sinks, g.Concat(g.Shape(k, start=1, end=2), [-1, 1, 1], axis=0))
        top = g.Max(top, sinks)
    e = _exp(g, scores - top)
    terms = e if sinks is None else g.Concat(e, _exp(g, sinks - top), axis=-1)
    weights = e * across(v_scale)
    peak = g.Clip(g.ReduceMax(weights, LAST), spec.TINY)
    fixed = weights * (spec.FIXED_ONE / peak)
    ratio = spec.PROBABILITY_SUM / _fixed_sum(g, fixed)
    sums = _flush(g, _integer_product(g, g.Round(fixed * ratio), v))  # which turns -0 to +0
    mixed = sums * (peak / ratio / _fixed_sum(g, terms * spec.FIXED_ONE))
    return g.Reshape(g.Transpose(mixed, perm=[0, 3, 1, 2, 4]), [0, 0, -1])


def Attend(g: Writer, q: Name, k: Name, v: Name, mask: Name) -> Name:
    """From `Heads` of each to [batch, tokens, heads * dim]."""
    return _attend(g, q, k, v, lambda: g.Unsqueeze(mask.to(np.bool_), [1, 2, 3]))


def _in_window(g: Writer, q: Name, k: Name, v: Name, mask: Name, window: Name) -> tuple[Name, Name, Callable[[], Name]]:
    """Without the keys that are before every query's window, so that a step's work stops growing."""
    counts, end = g.CumSum(g.Abs(g.Sign(mask)), 1), g.Shape(mask, start=1)
    after = g.Slice(counts, g.Neg(g.Shape(q, start=2, end=3)), end, [1]) - window
    passed = g.ReduceSum((counts <= g.Slice(after, [0], [1], [1])).to(np.int64), [1], keepdims=0)
    first = g.ReduceMin(passed)
    k, v, counts, mask = (g.Slice(x, first, end, [axis]) for x, axis in ((k, 2), (v, 2), (counts, 1), (mask, 1)))
    is_near = g.Unsqueeze(after, [1, 2, 4]) < g.Unsqueeze(counts, [1, 2, 3])
    return k, v, lambda: is_near & g.Unsqueeze(mask.to(np.bool_), [1, 2, 3])


def WindowAttend(g: Writer, q: Name, k: Name, v: Name, mask: Name, window: Name, sinks: Name) -> Name:
    """A sink of -infinity is none."""
    return _attend(g, q, *_in_window(g, q, k, v, mask, window), sinks)


def CappedAttend(g: Writer, q: Name, k: Name, v: Name, mask: Name, window: Name, sinks: Name, cap: Name) -> Name:
    return _attend(g, q, *_in_window(g, q, k, v, mask, window), sinks, cap)


def Route(g: Writer, logits: Name, chosen: Name, among: Name) -> Name:
    """TopK too puts the lower of two equals' numbers first."""
    best, numbers = g.TopK(logits, among, outputs=2)
    fixed = _exp(g, best - g.Slice(best, [0], [1], LAST)) * spec.FIXED_ONE
    shares = _flush(g, g.Slice(fixed, [0], chosen, LAST) / _fixed_sum(g, fixed))
    return g.Concat(g.Slice(numbers, [0], chosen, LAST).to(np.float32), shares, axis=-1)


def _halves(g: Writer, routes: Name) -> list[Name]:
    return g.Split(routes, axis=-1, num_outputs=2, outputs=2)


def Mix(g: Writer, y: Name, routes: Name) -> Name:
    shares = _halves(g, routes)[1]
    parts = _flush(g, g.Reshape(y, g.Concat(g.Shape(shares), LAST, axis=0)) * g.Unsqueeze(shares, LAST))
    others = g.Gather(g.Shape(shares), 2) - 1
    return g.loop(
        others,
        g.Gather(parts, 0, axis=2),
        lambda body, i, total: Residual(body, total, body.Gather(parts, i + 1, axis=2)),
    )


def _by_expert(
    g: Writer, routes: Name, inputs: Name, weights: Name, row_scales: Name, product: Callable[..., Name]
) -> Name:
    """A turn for each expert that was chosen. `product(body, expert, which inputs, its scales)` gives [1, pairs, m]."""
    numbers = g.Reshape(_halves(g, routes)[0], LAST).to(np.int64)
    present, pairs, m = g.Unique(numbers), g.Size(numbers), g.Shape(weights, start=-1)
    sources = g.Range(0, pairs, 1) / (pairs / g.Gather(g.Shape(inputs), -2))
    scales = g.Reshape(row_scales, g.Concat(LAST, m, axis=0))

    def turn(body: Writer, i: Name, y: Name) -> Name:
        own = body.Reshape(body.NonZero(body.Equal(numbers, expert := body.Gather(present, i))), LAST)
        part = product(body, expert, body.Gather(sources, own), body.Gather(scales, expert))
        return body.ScatterND(y, body.Unsqueeze(own, LAST), body.Squeeze(part, [0]))

    y = g.loop(g.Size(present), g.ConstantOfShape(g.Concat(g.Shape(numbers), m, axis=0)), turn)
    return g.Reshape(y, g.Concat(g.Shape(routes, end=2), LAST, axis=0))


def Indexed(g: Writer, x: Name, routes: Name, high: Name, low: Name, row_scales: Name) -> Name:
    """The planes are [experts, columns, rows]."""
    inputs = Digits(g, g.Reshape(x, g.Concat([1, -1], g.Shape(high, start=1, end=2), axis=0)))

    def product(body: Writer, expert: Name, which: Name, scales: Name) -> Name:
        digits, extra, scale = (body.Gather(part, which, axis=1) for part in inputs)
        return Linear(body, digits, extra, scale, body.Gather(high, expert), body.Gather(low, expert), scales)

    return _by_expert(g, routes, inputs[2], high, row_scales, product)


def ByteIndexed(g: Writer, x: Name, routes: Name, weights: Name, row_scales: Name, column_scales: Name) -> Name:
    """`weights` is [experts, padded columns, rows]."""
    inputs = QuantiseBytes(g, g.Reshape(x, g.Concat([1, -1], g.Shape(column_scales), axis=0)), column_scales)

    def product(body: Writer, expert: Name, which: Name, scales: Name) -> Name:
        integers, scale = (body.Gather(part, which, axis=1) for part in inputs)
        return ByteLinear(body, integers, scale, body.Gather(weights, expert), scales)

    return _by_expert(g, routes, inputs[1], weights, row_scales, product)


def IndexedBias(g: Writer, y: Name, routes: Name, bias: Name) -> Name:
    numbers = _halves(g, routes)[0].to(np.int64)
    each = g.Reshape(bias, g.Concat(LAST, g.Shape(y, start=-1) / g.Shape(numbers, start=-1), axis=0))
    return y + g.Reshape(g.Gather(each, numbers), g.Shape(y))
