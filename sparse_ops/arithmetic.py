"""The arithmetic in plain torch. This is the specification; docs/arithmetic.md says the same in prose.

Every sum is a sum of integers that float64 holds exactly. Everything else is one IEEE operation at a time,
in float32 unless it says `double`. Changing any line here changes every stored hash.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

VERSION = 1

BLOCK = 256  # columns that share one norm bound
BLOCK_NORM = 32757.0  # rounding adds under 10, so a block's norm stays below 2^15
MAX_WIDTH = 2**17  # 2^17 squares of at most 2^36 stay exact in float64
MAX_FACTOR = 2**30  # entries, zeros included: a factor is converted dense, and a GPU indexes it with int32
MAX_HEAD_DIM = BLOCK
MAX_KEYS = 2**20
MAX_VALUE = 2.0**50
PEAK = 2.0**18
PEAK_FLOOR = 2.0**-40
TINY = 2.0**-60

EXP_FLOOR = -41.0  # exp(-41) is just above TINY
LOG2_E = 1.4426950408889634
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469057e-4  # 355/512 times a small integer is exact
EXP_TERMS = [1 / math.factorial(n) for n in range(7)]
HALVINGS = [2.0**-n for n in range(60)]

TURN = 2 * math.pi
COS_TERMS = [(-1) ** n / math.factorial(2 * n) for n in range(11)]
SIN_TERMS = [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)]

FIXED_ONE = 2.0**30
PROBABILITY_SUM = BLOCK_NORM * 2**12  # about 2^27: an int16 digit and a 12-bit digit


class Quantised(NamedTuple):
    """Vectors as `integers * scale`: int16 [..., n] and float32 [..., 1]."""

    integers: Tensor
    scale: Tensor


class Curve(NamedTuple):
    """A gate other than SiLU: z is `slope · x + cubic · x³`. First x is cut off at `limit`, and `up` at ±`limit`."""

    slope: float
    cubic: float = 0.0
    limit: float = MAX_VALUE
    shift: float = 0.0  # then added to `up`


GELU = Curve(1.5957691216057308, 0.07135481627260025)  # its tanh form: √(8/π), and 0.044715 times that


class Scoring(NamedTuple):
    """How a block's attention differs from the plain one."""

    window: int | None = None  # tokens that a query sees, with itself
    cap: Tensor | None = None  # [1]
    sinks: Tensor | None = None  # [heads]


PLAIN = Scoring()


def divide(a: Tensor | float, b: Tensor | float) -> Tensor:
    """A true division. With a Python scalar on either side, torch may multiply by a reciprocal instead."""
    like = a if isinstance(a, Tensor) else b
    assert isinstance(like, Tensor)
    return torch.div(*(x if isinstance(x, Tensor) else like.new_full((), x) for x in (a, b)))


def sqrt(x: Tensor) -> Tensor:
    """Correctly rounded, which torch's float32 root is not."""
    return x.double().sqrt().float()


def flush(x: Tensor) -> Tensor:
    """Turns -0 and tiny values to +0, so that neither a zero's sign nor a flush-to-zero mode shows in a hash."""
    return torch.where(x.abs() < TINY, 0.0, x)


def polynomial(x: Tensor, terms: list[float]) -> Tensor:
    """Horner's rule; `terms` starts with the constant."""
    total = x * terms[-1] + terms[-2]
    for term in reversed(terms[:-2]):
        total = total * x + term
    return total


def exp(x: Tensor) -> Tensor:
    """e^x for x <= 0."""
    clamped = x.clamp(min=EXP_FLOOR)
    k = (clamped * LOG2_E).round()
    rest = (clamped - k * LN2_HIGH) - k * LN2_LOW
    power = x.new_tensor(HALVINGS)[(-k).nan_to_num().long()]
    return torch.where(x < EXP_FLOOR, 0.0, polynomial(rest, EXP_TERMS) * power)


def peak_gain(x: Tensor) -> Tensor:
    """What takes each vector's peak to 2^18."""
    return divide(PEAK, x.abs().amax(-1, keepdim=True).clamp(min=PEAK_FLOOR))


def squares(x: Tensor) -> tuple[Tensor, Tensor]:
    """The float64 integers `round(x * gain)^2`, and that `gain`."""
    gain = peak_gain(x)
    coarse = (x * gain).round().double()
    return coarse * coarse, gain


def _root(total: Tensor, gain: Tensor) -> Tensor:
    return sqrt(total.float().clamp(min=PEAK * PEAK)) / gain


def norm(x: Tensor) -> Tensor:
    """The Euclidean norm [..., 1] of each vector, at least 2^-40."""
    squared, gain = squares(x)
    return _root(squared.sum(-1, keepdim=True), gain)


def quantise(x: Tensor, block_norm: float = BLOCK_NORM) -> Quantised:
    """Rounds each vector to integers whose largest block has a norm of about `block_norm`."""
    squared, gain = squares(x)
    if x.shape[-1] > BLOCK:
        blocks = pad(squared, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    else:
        blocks = squared.unsqueeze(-2)
    scale = divide(_root(blocks.sum(-1).amax(-1, keepdim=True), gain), block_norm)
    return Quantised((x / scale).round().to(torch.int16), scale)


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of integers, exact in float64 in any order, rounded once to float32."""
    sums = torch.matmul(a.double(), b.double())
    return torch.where(sums == 0, 0.0, sums).float()


def rescale(sums: Tensor, row_scales: Tensor, token_scale: Tensor, bias: Tensor | None) -> Tensor:
    y = (sums * row_scales) * token_scale
    return y if bias is None else y + bias


def rms_norm(x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
    squared, gain = squares(x)
    mean = divide(squared.sum(-1, keepdim=True).float(), x.shape[-1]) / gain / gain
    return flush(x / sqrt(mean + eps) * weight)


def head_norm(x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
    """`rms_norm` of each head of x [..., heads * head_dim]."""
    return rms_norm(x.unflatten(-1, (-1, len(weight))), weight, eps).flatten(-2)


def add(a: Tensor, b: Tensor) -> Tensor:
    return flush(a + b)


def scale(x: Tensor, factor: Tensor) -> Tensor:
    return flush(x * factor)


def cap(x: Tensor, limit: Tensor) -> Tensor:
    """tanh(x / limit) * limit."""
    e = exp(x.abs() / limit * -2.0)
    size = (1.0 - e) / (e + 1.0) * limit
    return flush(torch.where(x < 0, -size, size))


def gate(x: Tensor, up: Tensor, curve: Tensor | None = None) -> Tensor:
    """x * sigmoid(z) * up, where z is x for SiLU. `Curve` explains the others."""
    z = x
    if curve is not None:
        slope, cubic, limit, shift = curve
        x, up = torch.where(x > limit, limit, x), torch.where(up > limit, limit, up)
        z, up = (x * x * cubic + slope) * x, torch.where(up < -limit, -limit, up) + shift
    e = exp(-z.abs())
    return flush(torch.where(z < 0, x * e, x) / (e + 1.0) * up)


def rotary(positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
    """Positions [...] to [..., head_dim]: the cosines, then the sines."""
    turns = (positions.float().unsqueeze(-1) * frequencies).double() * (1 / TURN)
    angle = (turns - turns.round()) * TURN
    square = angle * angle
    cos_sin = torch.cat([polynomial(square, COS_TERMS), polynomial(square, SIN_TERMS) * angle], -1)
    return flush(cos_sin.float() * amplitude)


def rotate(x: Tensor, cos_sin: Tensor, head_dim: int | None = None) -> Tensor:
    """Applies `rotary`'s result to every head of x [..., heads * head_dim], or if that is wider, to its start."""
    turned = cos_sin.shape[-1]
    heads = x.unflatten(-1, (-1, head_dim or turned))
    (first, second), (cos, sin) = heads[..., :turned].chunk(2, -1), cos_sin.unsqueeze(-2).chunk(2, -1)
    parts = [first * cos - second * sin, second * cos + first * sin, heads[..., turned:]]
    return flush(torch.cat(parts, -1)).flatten(-2)


def fixed_sum(x: Tensor) -> Tensor:
    return x.round().double().sum(-1, keepdim=True).float().clamp(min=1.0)


def visible_keys(real: Tensor, queries: int, window: int | None) -> Tensor:
    """[queries, keys], for the last of the keys. A window counts only `real` tokens, so padding changes nothing."""
    places, counts = torch.arange(len(real), device=real.device), real.cumsum(0)
    visible = (places <= places[-queries:, None]) & real
    return visible if window is None else visible & (counts > counts[-queries:, None] - window)


def attend(
    q: Quantised, k: Quantised, v: Quantised, visible: Tensor, limit: Tensor | None = None, sink: Tensor | None = None
) -> Tensor:
    """Softmax attention: q is [..., queries, d], k and v are [..., keys, d], `visible` is [..., queries, keys].

    A `limit` caps the scores. A `sink` [..., 1, 1] is one more score, whose value is zero.
    """
    query_scale = q.scale / sqrt(q.scale.new_full((), q.integers.shape[-1]))
    scores = rescale(integer_product(q.integers, k.integers.mT), k.scale.mT, query_scale, None)
    scores = scores if limit is None else cap(scores, limit)
    top = torch.where(visible, scores, -math.inf).amax(-1, keepdim=True)
    top = top if sink is None else torch.maximum(top, sink)
    e = torch.where(visible, exp(torch.where(visible, scores - top, 0.0)), 0.0)
    terms = e if sink is None else torch.cat([e, exp(sink - top)], -1)

    weights = torch.where(visible, e * v.scale.mT, 0.0)
    peak = weights.amax(-1, keepdim=True).clamp(min=TINY)
    fixed = weights * divide(FIXED_ONE, peak)
    ratio = divide(PROBABILITY_SUM, fixed_sum(fixed))
    sums = integer_product((fixed * ratio).round(), v.integers)
    return sums * (peak / ratio / fixed_sum(terms * FIXED_ONE))
