"""The elementary functions, as formulas. Each errs by about 1e-9 before its one rounding, so by less than one ULP."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add

from .formulas import Term, where

LN2, LOG2_E, ROOT_2 = 0.6931471805599453, 1.4426950408889634, 1.4142135623730951
EXP_LIMIT = 200.0  # beyond it, even e^x times any float32 rounds to 0 or to infinity
EXPM1_TERMS = [1 / math.factorial(n + 1) for n in range(8)]
ATANH_TERMS = [1 / (2 * n + 1) for n in range(8)]
ATAN_TERMS = [(-1) ** n / (2 * n + 1) for n in range(12)]
SIN_TERMS = [(-1) ** n / math.factorial(2 * n + 1) for n in range(8)]
# floor(2^203 / π) in pieces of 29 bits, so that each one's product with a float32 is exact.
OVER_PI = [
    math.ldexp(0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9 >> 203 - 29 * n & 2**29 - 1, -29 * n)
    for n in range(1, 8)
]
# erf(x) / x in x²/8 − 1, interpolated at 20 Chebyshev nodes. Beyond 4, erf rounds to 1.
ERF_TERMS = [
    0.35353099561954215,
    -0.1765762332932892,
    0.13167512166462025,
    -0.10771044414410302,
    0.09020883714494014,
    -0.07472781257074841,
    0.059888903555390775,
    -0.04576578772582612,
    0.03304775025622779,
    -0.02246919993772733,
    0.014397091965097183,
    -0.008622341358686591,
    0.0047476391993702015,
    -0.0025422212206154073,
    0.0014372159312613072,
    -0.0006622194966461363,
    0.0001587696196752785,
    -7.775892249416875e-05,
    9.725663769924159e-05,
    -3.5566795785810666e-05,
]
ROOT_2_OVER_PI, TWO_OVER_ROOT_PI, GELU_CUBIC = 0.7978845608028654, 1.1283791670955126, 0.044715


def _exp_parts(x: Term) -> tuple[Term, Term]:
    """e^x is `power + power * rest`."""
    x = x.at_least(-EXP_LIMIT).at_most(EXP_LIMIT)
    k = (x * LOG2_E).round()
    r = x - k * LN2
    return k.two_to(), r.polynomial(EXPM1_TERMS) * r


def exp(x: Term) -> Term:
    power, rest = _exp_parts(x)
    return (rest + 1) * power


def expm1(x: Term) -> Term:
    power, rest = _exp_parts(x)
    return (power - 1) + power * rest


def log(x: Term) -> Term:
    k = (x * ROOT_2).exponent()
    mantissa = x * (-k).two_to()
    s = (mantissa - 1) / (mantissa + 1)
    inside = k * LN2 + (s * s).polynomial(ATANH_TERMS) * (s + s)
    return where(x > 0, where(x < math.inf, inside, x), where(x.equals(0), -math.inf, math.nan))


def log1p(x: Term) -> Term:
    u = x + 1
    return where(u.equals(1) + u.equals(math.inf), x, log(u) * (x / (u - 1)))  # the ratio undoes u's rounding


def sqrt(x: Term) -> Term:
    return x.root()


def _wide_sqrt(x: Term) -> Term:
    guess = x.root()
    return where(x.equals(0), x, (guess + x / guess) * 0.5)


def sigmoid(x: Term) -> Term:
    return 1 / (exp(-x) + 1)


def tanh(x: Term) -> Term:
    t = expm1(x + x)
    return t / (t + 2)


def sinh(x: Term) -> Term:
    return (expm1(x) - expm1(-x)) * 0.5


def cosh(x: Term) -> Term:
    return (exp(x) + exp(-x)) * 0.5


def softplus(x: Term) -> Term:
    return x.at_least(0) + log1p(exp(-abs(x)))


def erf(x: Term) -> Term:
    near = x.at_least(-4).at_most(4)
    return where(abs(x) > 4, near * 0.25, (near * near * 0.125 - 1).polynomial(ERF_TERMS) * near)


def _is_odd(k: Term) -> Term:
    return abs(k - (k * 0.5).round() * 2).equals(1)


def _wave(x: Term, offset: float) -> Term:
    """sin(x + π · offset), for any float32."""
    pieces = [(whole := x * piece) - (whole * 0.5).round() * 2 for piece in OVER_PI]  # half turns, modulo 2
    k = (reduce(add, pieces) + offset).round()
    angle = reduce(add, pieces, offset - k) * math.pi  # in this order, what cancels does so exactly
    return (angle * angle).polynomial(SIN_TERMS) * where(_is_odd(k), -angle, angle)


def sin(x: Term) -> Term:
    return _wave(x, 0.0)


def cos(x: Term) -> Term:
    return _wave(x, 0.5)


def tan(x: Term) -> Term:
    return sin(x) / cos(x)


def atan(x: Term) -> Term:
    steep = abs(x) > 1
    z = where(steep, 1 / abs(x), abs(x))
    turned = z > ROOT_2 - 1
    w = where(turned, (z - 1) / (z + 1), z)
    angle = (w * w).polynomial(ATAN_TERMS) * w + turned * (math.pi / 4)
    angle = where(steep, math.pi / 2 - angle, angle)
    return where(x < 0, -angle, angle)


def asin(x: Term) -> Term:
    return atan(x / _wide_sqrt((1 - x) * (1 + x)))


def acos(x: Term) -> Term:
    return atan(_wide_sqrt((1 - x) * (1 + x)) / abs(x)) * where(x < 0, -1, 1) + (x < 0) * math.pi


def square(x: Term) -> Term:
    return x * x


def cube(x: Term) -> Term:
    return x * x * x


def power(x: Term, y: Term) -> Term:
    """With C's special cases. It gives the bits of `square` and `cube`, so that they may stand in for it."""
    size = where(y.equals(0) + abs(x).equals(1) * y.equals(y) + x.equals(1), 1, exp(log(abs(x)) * y))
    signed = where(_is_odd(y) * ((x < 0) + (1 / x < 0)), -size, size)
    undefined = (x < 0) * (x > -math.inf) * (1 - y.round().equals(y))
    return where(y.equals(2), square(x), where(y.equals(3), cube(x), where(undefined, math.nan, signed)))


def gelu(x: Term) -> Term:
    return (erf(x * (1 / ROOT_2)) + 1) * 0.5 * x


def _gelu_angle(x: Term) -> Term:
    return (x * x * GELU_CUBIC + 1) * x * (2 * ROOT_2_OVER_PI)


def gelu_tanh(x: Term) -> Term:
    return x * sigmoid(_gelu_angle(x))


def silu(x: Term) -> Term:
    return x / (exp(-x) + 1)


def _bell(x: Term) -> Term:
    """The slope of the sigmoid."""
    e = exp(-abs(x))
    return e / square(e + 1)


SLOPES: dict[Callable[[Term], Term], Callable[[Term], Term]] = {
    exp: exp,
    expm1: exp,
    log: lambda x: 1 / x,
    log1p: lambda x: 1 / (x + 1),
    sqrt: lambda x: 0.5 / _wide_sqrt(x),
    sigmoid: _bell,
    tanh: lambda x: _bell(x + x) * 4,
    sinh: cosh,
    cosh: sinh,
    softplus: sigmoid,
    erf: lambda x: exp(-(x * x)) * TWO_OVER_ROOT_PI,
    sin: cos,
    cos: lambda x: -sin(x),
    tan: lambda x: 1 / square(cos(x)),
    atan: lambda x: 1 / (x * x + 1),
    asin: lambda x: 1 / _wide_sqrt((1 - x) * (1 + x)),
    acos: lambda x: -1 / _wide_sqrt((1 - x) * (1 + x)),
    square: lambda x: x + x,
    cube: lambda x: x * x * 3,
    gelu: lambda x: (erf(x * (1 / ROOT_2)) + 1) * 0.5 + x * exp(x * x * -0.5) * (ROOT_2_OVER_PI / 2),
    gelu_tanh: lambda x: (
        sigmoid(angle := _gelu_angle(x)) + x * _bell(angle) * (x * x * (3 * GELU_CUBIC) + 1) * (2 * ROOT_2_OVER_PI)
    ),
    silu: lambda x: sigmoid(x) + x * _bell(x),
}
