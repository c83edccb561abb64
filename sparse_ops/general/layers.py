"""Softmax, the norms, attention and cross-entropy, over the exact operations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from ..errors import BadInput
from . import functions, kernels
from . import operations as exact
from .formulas import Term


def _exp_below(x: Term, top: Term) -> Term:
    return functions.exp(x - top)


def _softmax_slope(gradient: Term, y: Term, expected: Term) -> Term:
    return (gradient - expected) * y


def _softmax(x: Tensor, axis: int) -> Tensor:
    e = kernels.evaluate(_exp_below, x, x.amax(axis, keepdim=True))
    return exact.divide(e, exact.total(e, [axis]))


class _Softmax(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int) -> Tensor:
        ctx.save_for_backward(y := _softmax(x, axis))
        ctx.axis = axis
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (y,) = ctx.saved_tensors
        return kernels.evaluate(_softmax_slope, gradient, y, exact.total(gradient * y, [ctx.axis])), None


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Entries more than 104 below the largest give exactly 0, so any of the usual mask values will do."""
    return (_Softmax.apply if exact.tracked(x) else _softmax)(x, axis) if x.numel() else x


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """The largest term, which is 1, stays out of the sum, so that a probability near 1 keeps its logarithm."""
    if not x.numel():
        return x
    first = x.argmax(axis, keepdim=True)
    below = exact.subtract(x, exact.pick(x, axis, first))
    others = exact.total(exact.apply(below, functions.exp).scatter(axis, first, 0.0), [axis])
    return exact.subtract(below.scatter(axis, first, 0.0), exact.apply(others, functions.log1p))


def deviation(variance: Tensor, eps: Tensor | float) -> Tensor:
    return exact.apply(variance + eps, functions.sqrt)


def standardise(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`(x − mean) / sqrt(variance + eps)`, the mean and the variance."""
    mean = exact.mean(x, axes)
    centred = exact.subtract(x, mean)
    variance = exact.mean(centred, axes, squared=True)
    return exact.divide(centred, deviation(variance, eps)), mean, variance


def rms_norm(x: Tensor, axes: Sequence[int], weight: Tensor, eps: Tensor | float) -> Tensor:
    return exact.multiply(exact.divide(x, deviation(exact.mean(x, axes, squared=True), eps)), weight)


def rotate(first: Tensor, second: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    times = exact.multiply
    return times(first, cos) - times(second, sin), times(second, cos) + times(first, sin)


def grouped_matmul(a: Tensor, b: Tensor) -> Tensor:
    """[batch, heads, m, k] by [batch, shared heads, k, n], where neighbouring heads of `a` share one of `b`."""
    batch, heads, rows, width = a.shape
    if heads % b.shape[1]:
        raise BadInput(f"{heads} heads cannot share {b.shape[1]} evenly")
    y = exact.matmul(a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, width), b)
    return y.view(batch, heads, rows, b.shape[3])


def masked_softmax(scores: Tensor) -> Tensor:
    """Over the last axis. A query whose every score is −infinity gets zeros."""
    blind = scores.detach().amax(-1, keepdim=True) == -math.inf
    return softmax(scores.masked_fill(blind, 0.0)).masked_fill(blind, 0.0) if blind.any() else softmax(scores)


def _loss_slope(e: Term, sums: Term, wanted: Term, mass: Term, gradient: Term) -> Term:
    return (e / sums * mass - wanted) * gradient


class _CrossEntropy(Function):
    """One loss a row. It keeps a single tensor of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor) -> Tensor:
        top = exact.largest(logits, 1)
        e = kernels.evaluate(_exp_below, logits, top)
        sums = exact.total(e, [1])
        ctx.save_for_backward(e, sums, target)
        if not target.is_floating_point():
            return (kernels.evaluate(functions.log, sums) - (logits.gather(1, target[:, None]) - top))[:, 0]
        surprise = kernels.evaluate(functions.log, sums) - (logits - top)
        return exact.total(surprise.mul_(target).masked_fill_(target == 0, 0.0), [1])[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        e, sums, target = ctx.saved_tensors
        wanted = target if target.is_floating_point() else torch.zeros_like(e).scatter_(1, target[:, None], 1.0)
        return kernels.evaluate(_loss_slope, e, sums, wanted, exact.total(wanted, [1]), gradient[:, None]), None


def cross_entropy(logits: Tensor, target: Tensor, ignore_index: int = -100) -> Tensor:
    """The mean loss of logits [..., classes], against class numbers [...] or fixed probabilities [..., classes]."""
    soft, classes = target.is_floating_point(), logits.shape[-1]
    if target.shape != (logits.shape if soft else logits.shape[:-1]):
        raise BadInput(
            f"the logits are {list(logits.shape)} and the target is {target.dtype} {list(target.shape)}; "
            "the classes must be the logits' last axis"
        )
    logits, target = logits.reshape(-1, classes).float(), target.detach()
    if soft:
        return exact.mean(_CrossEntropy.apply(logits, target.reshape(-1, classes).float()), [0])[0]
    target = target.flatten().long()
    if not (counted := target != ignore_index).all():
        logits, target = logits[counted], target[counted]
    if len(outside := target[(target < 0) | (target >= classes)]):
        raise BadInput(f"the target {int(outside[0])} is not one of {classes} classes")
    if not len(target):
        raise BadInput("there is no target that is not ignored")
    return exact.mean(_CrossEntropy.apply(logits, target), [0])[0]
