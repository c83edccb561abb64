"""The differentiable operations. No backward pass here holds a floating-point sum whose order torch would choose.

Torch's own backward passes are left only those of single IEEE operations, and of moves that copy no element twice.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from ..errors import BadInput
from . import functions, kernels
from .deferred import computed, defer
from .formulas import Term, in_float64, where
from .versions import rules


def tracked(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def differentiable(forward: Callable[..., Tensor], *backwards: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`forward(*tensors, *settings)`. Each tensor has a `backward(gradient, *tensors, *settings)`."""

    class Exactly(Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Tensor:
            ctx.save_for_backward(*arguments[: len(backwards)])
            ctx.settings = arguments[len(backwards) :]
            return forward(*arguments)

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            arguments = (*ctx.saved_tensors, *ctx.settings)
            wanted = ctx.needs_input_grad
            return tuple(backwards[i](gradient, *arguments) if wanted[i] else None for i in range(len(arguments)))

    return lambda *arguments: (Exactly.apply if tracked(*arguments[: len(backwards)]) else forward)(*arguments)


def linear_map(forward: Callable[..., Tensor], adjoint: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`forward(x, *settings)`, whose `adjoint(gradient, x's shape, *settings)` does not need x kept."""

    class Exactly(Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, *settings: Any) -> Tensor:
            ctx.shape, ctx.settings = x.shape, settings
            return forward(x, *settings)

        @staticmethod
        @once_differentiable
        def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
            return adjoint(gradient, ctx.shape, *ctx.settings), *[None] * len(ctx.settings)

    return lambda x, *settings: (Exactly.apply if tracked(x) else forward)(x, *settings)


def number(value: float, like: Tensor) -> Tensor:
    return like.new_full((), value)


def _total(x: Tensor, axes: Sequence[int], squared: bool = False) -> Tensor:
    axes = sorted({range(x.ndim)[axis] for axis in axes})
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    first = axes[0] if axes else 0
    if axes != list(range(first, first + len(axes))):
        x = x.movedim(axes, list(range(first, first + len(axes))))
    sizes = x.shape[:first], x.shape[first : first + len(axes)], x.shape[first + len(axes) :]
    return kernels.total(x.reshape([math.prod(part) for part in sizes]), squared).view(kept)


def _unbroadcast(gradient: Tensor, shape: Sequence[int]) -> Tensor:
    padded = [1] * (gradient.ndim - len(shape)) + list(shape)
    axes = [axis for axis, size in enumerate(padded) if size != gradient.shape[axis]]
    return (_total(gradient.float(), axes).to(gradient.dtype) if axes else gradient).reshape(shape)


# `total(x, axes)` and `total_of_squares(x, axes)` keep the axes, with size 1.
total = linear_map(_total, lambda gradient, shape, axes: gradient.expand(shape))
total_of_squares = differentiable(
    lambda x, axes: _total(x, axes, squared=True), lambda gradient, x, axes: x * (gradient + gradient)
)
_expand = linear_map(Tensor.expand, lambda gradient, shape, _: _unbroadcast(gradient, shape))


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == tuple(shape) else _expand(x, shape)


def aligned(*tensors: Tensor) -> Sequence[Tensor]:
    """For a torch operation that broadcasts, whose backward pass would otherwise add in its own order."""
    if not tracked(*tensors):
        return tensors
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    return [expand(x, shape) if x.requires_grad else x for x in tensors]


def add(a: Tensor, b: Tensor) -> Tensor:
    return defer(Term.__add__, a, b) or torch.add(*aligned(a, b))


def subtract(a: Tensor, b: Tensor) -> Tensor:
    return defer(Term.__sub__, a, b) or torch.sub(*aligned(a, b))


def multiply(a: Tensor, b: Tensor) -> Tensor:
    return defer(Term.__mul__, a, b) or torch.mul(*aligned(a, b))


def select(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if later := defer(where, a, b, condition=condition):
        return later
    condition, a, b = aligned(condition, a, b)
    return torch.where(condition, a, b)


def _is_nan(x: Term) -> Term:
    return x.equals(x).equals(x < x)


def is_nan(x: Tensor) -> Tensor:
    return defer(_is_nan, x, dtype=torch.bool) or torch.isnan(x)


_divide = differentiable(
    torch.div,
    lambda gradient, a, b: _unbroadcast(gradient / b, a.shape),
    lambda gradient, a, b: _unbroadcast(-gradient * (a / b / b), b.shape),
)


def divide(a: Tensor, b: Tensor) -> Tensor:
    return defer(Term.__truediv__, a, b) or _divide(a, b)


def larger(a: Tensor, b: Tensor) -> Tensor:
    """`a` where they tie, and +0 for any zero: devices order -0 and +0 differently."""
    if later := defer(Term.larger, a, b):
        return later
    y = select((a >= b) | (a != a), a, b) if tracked(a, b) else torch.maximum(a, b)
    return y.add_(0.0) if y.is_floating_point() else y


def smaller(a: Tensor, b: Tensor) -> Tensor:
    y = select((a <= b) | (a != a), a, b) if tracked(a, b) else torch.minimum(a, b)
    return y.add_(0.0) if y.is_floating_point() else y


# `pick(x, axis, indices)` is `gather`, for indices that do not repeat. Torch's backward pass adds atomically, which on
# CUDA flushes subnormal numbers. Adding 0 turns -0 to +0, as that addition does.
pick = linear_map(
    Tensor.gather,
    lambda gradient, shape, axis, indices: gradient.new_zeros(shape).scatter_(axis, indices, gradient + 0.0),
)


def largest(x: Tensor, axis: int) -> Tensor:
    """It keeps the axis. The first of equals takes the gradient."""
    y = pick(x, axis, x.argmax(axis, keepdim=True)) if tracked(x) else x.amax(axis, keepdim=True)
    return y + 0.0 if y.is_floating_point() else y


def mean(x: Tensor, axes: Sequence[int], squared: bool = False) -> Tensor:
    sums = (total_of_squares if squared else total)(x, axes)
    return _divide(sums, number(x.numel() // max(sums.numel(), 1), x))


running_total = linear_map(
    lambda x, axis: rules().running_total(x, axis),
    lambda gradient, _, axis: rules().running_total(gradient.flip(axis), axis).flip(axis),
)

_product = differentiable(
    kernels.product,
    lambda gradient, a, b: _unbroadcast(kernels.product(gradient, b.mT), a.shape),
    lambda gradient, a, b: _unbroadcast(
        # The same bits either way; this gives a transposed weight's gradient in the weight's own layout.
        kernels.product(gradient.mT, a).mT if b.stride(-2) == 1 else kernels.product(a.mT, gradient),
        b.shape,
    ),
)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """As `torch.matmul`. Each result depends only on those of its terms that are not zero."""
    if not (a.ndim and b.ndim):
        raise BadInput("a product's operands cannot be scalars")
    if b.ndim == 1:
        return matmul(a, b[:, None])[..., 0]
    if b.ndim == 2:
        return _product(a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b).view(*a.shape[:-1], b.shape[1])
    return _product(a[None], b)[..., 0, :] if a.ndim == 1 else _product(a, b)


@cache
def _chained(function: Callable[[Term], Term]) -> Callable[[Term, Term], Term]:
    return lambda gradient, x: gradient * functions.SLOPES[function](x)


_apply = differentiable(
    lambda x, function: kernels.evaluate(function, x),
    lambda gradient, x, function: kernels.evaluate(_chained(function), gradient, x),
)


@cache
def _rounded(function: Callable[[Term], Term]) -> Callable[[Term], Term]:
    return lambda x: in_float64(function, x)[0]


def apply(x: Tensor, function: Callable[[Term], Term]) -> Tensor:
    """It takes any function that functions.SLOPES lists."""
    return defer(_rounded(function), x) or _apply(computed(x), function)


def _base_slope(gradient: Term, x: Term, y: Term) -> Term:
    return where(y.equals(0), 0, gradient * y * functions.power(x, y - 1))


def _exponent_slope(gradient: Term, x: Term, y: Term) -> Term:
    return where(x.equals(0), 0, gradient * functions.power(x, y) * functions.log(x))


_power = differentiable(
    lambda x, y: kernels.evaluate(functions.power, x, y),
    lambda gradient, x, y: _unbroadcast(kernels.evaluate(_base_slope, gradient, x, y), x.shape),
    lambda gradient, x, y: _unbroadcast(kernels.evaluate(_exponent_slope, gradient, x, y), y.shape),
)


def power(x: Tensor, y: Tensor) -> Tensor:
    if y.numel() == 1 and y.ndim <= x.ndim and not tracked(y) and (exponent := y.item()) in (2, 3):
        if exponent == 2 and not tracked(x):
            return multiply(x, x)
        return apply(x, functions.square if exponent == 2 else functions.cube)
    return _power(computed(x), computed(y))


def _scatter(rows: Tensor, targets: Tensor, count: int) -> Tensor:
    if not rows.numel():
        return rows.new_zeros(count, *rows.shape[1:])
    sums = rules().scattered_total(rows.reshape(len(rows), -1).float(), targets, count)
    return sums.to(rows.dtype).view(count, *rows.shape[1:])


# `take(x, indices)` picks along the first axis by a vector. `scatter(rows, targets, count)` is its adjoint.
take = linear_map(
    lambda x, indices: x.index_select(0, indices),
    lambda gradient, shape, indices: _scatter(gradient, indices, shape[0]),
)
scatter = linear_map(_scatter, lambda gradient, shape, targets, count: gradient.index_select(0, targets))


def moved(x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """`move(x)`, for a function that only rearranges elements, but may repeat them."""
    if not tracked(x):
        return move(x)
    sources = move(torch.arange(x.numel(), device=x.device).view(x.shape))
    return take(x.flatten(), sources.flatten()).view(sources.shape)
