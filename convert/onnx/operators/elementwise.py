"""Operators on single elements: IEEE operations, comparisons, casts, functions and activations."""

from collections.abc import Callable
from decimal import Context, Decimal
from functools import reduce
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ....sparse_ops import BadInput
from ....sparse_ops.general import functions, randomness
from ....sparse_ops.general import operations as exact
from ....sparse_ops.general.operations import apply, number
from .table import DTYPES, OPERATORS, Operator, before_opset, cast, in_float32, operator


def _unary(function: Callable[[Tensor], Tensor]) -> Operator:
    return lambda x: function(x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda a, b: function(a, b)


def _formula(function: Callable[..., functions.Term]) -> Operator:
    return in_float32(lambda x: apply(x.float(), function))


OPERATORS.update(
    Abs=_unary(torch.abs),
    Neg=_unary(torch.neg),
    Floor=_unary(torch.floor),
    Ceil=_unary(torch.ceil),
    Round=_unary(torch.round),
    Sign=lambda x: torch.where(x != x, x, x.sign()),
    Not=_unary(torch.logical_not),
    BitwiseNot=_unary(torch.bitwise_not),
    IsNaN=_unary(exact.is_nan),
    Add=_binary(exact.add),
    Sub=_binary(exact.subtract),
    Mul=_binary(exact.multiply),
    Equal=_binary(torch.eq),
    Less=_binary(torch.lt),
    LessOrEqual=_binary(torch.le),
    Greater=_binary(torch.gt),
    GreaterOrEqual=_binary(torch.ge),
    And=_binary(torch.logical_and),
    Or=_binary(torch.logical_or),
    Xor=_binary(torch.logical_xor),
    BitwiseAnd=_binary(torch.bitwise_and),
    BitwiseOr=_binary(torch.bitwise_or),
    BitwiseXor=_binary(torch.bitwise_xor),
    Where=exact.select,
    Max=lambda *xs: reduce(exact.larger, xs),
    Min=lambda *xs: reduce(exact.smaller, xs),
    Sum=lambda *xs: reduce(exact.add, xs),
    Mean=in_float32(lambda *xs: exact.divide(reduce(exact.add, xs), number(len(xs), xs[0]))),
    Reciprocal=lambda x: exact.divide(number(1, x), x),
    Relu=lambda x: exact.larger(number(0, x), x),
    PRelu=lambda x, slope: exact.select(x < 0, exact.multiply(x, slope), x),
    Softsign=in_float32(lambda x: exact.divide(x, x.abs() + 1)),
    Mish=in_float32(lambda x: x * apply(apply(x, functions.softplus), functions.tanh)),
)
FORMULAS = (
    *("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Erf", "Sigmoid", "Softplus"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh"),
)
OPERATORS.update((name, _formula(getattr(functions, name.lower()))) for name in FORMULAS)


def _check_divisor(b: Tensor) -> None:
    if not b.all():
        raise BadInput("an integer is divided by zero, which devices answer differently")


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return exact.divide(a, b)
    _check_divisor(b)
    if not b.is_signed():
        return torch.div(a, b, rounding_mode="trunc")
    negates = b == -1  # dividing the lowest integer by it would end the process
    return torch.where(negates, -a, torch.div(a, b.masked_fill(negates, 1), rounding_mode="trunc"))


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not a.is_floating_point():
        _check_divisor(b)
        return torch.fmod(a, b) if fmod else torch.remainder(a, b)
    dtype, (a, b) = a.dtype, exact.aligned(a.double(), b.double())
    rest = torch.fmod(a, b)  # which is exact
    if not fmod:
        rest = torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
        rest = torch.where(rest == 0, torch.zeros_like(rest).copysign(b.detach()), rest)
    return cast(rest, dtype)


def _integer_power(base: int, exponent: float, limits: torch.iinfo) -> int:
    """Cut to an integer as by a Cast. It is decimal arithmetic, since no float64 `pow` is the same everywhere."""
    y = Context(prec=40, traps=[]).power(Decimal(base), Decimal(exponent))
    return 0 if y.is_nan() else int(max(Decimal(limits.min), min(Decimal(limits.max), y)))


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    if x.is_floating_point():
        return cast(exact.power(x.float(), y.float()), x.dtype)
    if not y.is_floating_point():
        return torch.pow(x.long(), y.long()).to(x.dtype)
    x, y = torch.broadcast_tensors(x, y.detach().double())
    bits = torch.frexp(x.double()).exponent * y  # at most; a whole power that surely fits needs only integers
    result = torch.pow(x.long(), y.nan_to_num().clamp(0, 64).long()).to(x.dtype)
    if (others := ~((y == y.floor()) & (y >= 0) & (bits < torch.iinfo(x.dtype).bits))).any():
        pairs = list(zip(x[others].tolist(), y[others].tolist(), strict=True))
        found = {pair: _integer_power(*pair, torch.iinfo(x.dtype)) for pair in set(pairs)}
        result[others] = result.new_tensor([found[pair] for pair in pairs])
    return result


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@operator("Cast")
def cast_to(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two concern only 8-bit floats, which are refused."""
    return cast(x, DTYPES[to])


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, like.dtype)


@operator("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    for limit, bound in ((min, exact.larger), (max, exact.smaller)):
        if limit is not None:
            x = bound(x, limit if isinstance(limit, Tensor) else cast(torch.tensor(limit, device=x.device), x.dtype))
    return x


@before_opset(7, "PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    """A vector of slopes is for the channels, not the last axis."""
    return OPERATORS["PRelu"](x, slope.reshape(-1, *[1] * (x.ndim - 2)) if slope.ndim == 1 else slope)


@operator("LeakyRelu")
@in_float32
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return torch.where(x < 0, x * alpha, x)


@operator("ThresholdedRelu")
@in_float32
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@operator("Elu")
@in_float32
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x < 0, apply(exact.smaller(x, number(0, x)), functions.expm1) * alpha, x)


@operator("Selu")
@in_float32
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
@in_float32
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    if alpha > 0:
        return torch.where(x < 0, elu(exact.divide(x, number(alpha, x)), alpha=alpha), x)
    below = exact.divide(exact.smaller(x, number(0, x)), number(alpha, x))
    return torch.where(x < 0, apply(below, functions.expm1) * alpha, x)


@operator("HardSigmoid")
@in_float32
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(x * alpha + beta, 0.0, 1.0)


@operator("HardSwish")
@in_float32
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish")
@in_float32
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * apply(x * alpha, functions.sigmoid)


@operator("Gelu")
@in_float32
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return apply(x, functions.gelu if approximate == "none" else functions.gelu_tanh)


@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: Tensor | float | None = None,
    training_mode: Tensor | None = None,
    *,
    seed: int | None = None,
    training: bool = True,
) -> tuple[Tensor, Tensor]:
    """In training it draws from the stream of `set_determinism`.

    A node with a seed of its own always gives one mask, from NumPy's frozen generator, as ONNX's reference does.
    """
    if not training or training_mode is None or not training_mode:
        return x, torch.ones_like(x, dtype=torch.bool)
    p = 0.5 if ratio is None else float(ratio)
    randomness.check_probability(p)
    if seed is None:
        kept = randomness.keep_mask(x, p)
    else:
        kept = torch.as_tensor(np.random.RandomState(seed % 2**32).random_sample(x.shape) >= p, device=x.device)
    return randomness.drop(x, kept, p), kept
