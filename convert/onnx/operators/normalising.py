"""Softmax, the norms and the losses."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from ....sparse_ops.general import layers, windows
from ....sparse_ops.general import operations as exact
from .indexing import gather_elements
from .reductions import REDUCTIONS
from .table import OPERATORS, Operator, cast, in_float32, operator

EPSILON = 9.999999747378752e-06  # 1e-5 as an attribute holds it
Loss = Literal["none", "sum", "mean"]


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Operator:
    def run(x: Tensor, *, axis: int | None = None, opset: int = 13) -> Tensor:
        if not x.numel():
            return x
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return in_float32(run)


OPERATORS.update(
    Softmax=_along_axis(layers.softmax),
    LogSoftmax=_along_axis(layers.log_softmax),
    Hardmax=_along_axis(lambda x, axis: torch.zeros_like(x).scatter_(axis, x.argmax(axis, keepdim=True), 1.0)),
)


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    y = exact.multiply(x, scale)
    return y if bias is None else exact.add(y, bias)


def _by_channel(x: Tensor, *vectors: Tensor) -> list[Tensor]:
    return [vector.reshape(-1, *[1] * (x.ndim - 2)) for vector in vectors]


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    outputs: int = 1,
) -> tuple[Tensor, ...]:
    y, mean, variance = layers.standardise(x.float(), range(x.ndim)[axis:], epsilon)
    y = cast(_affine(y, scale.float(), None if bias is None else bias.float()), x.dtype)
    return (y,) if outputs == 1 else (y, mean, OPERATORS["Reciprocal"](layers.deviation(variance, epsilon)))


@operator("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1) -> Tensor:
    return cast(layers.rms_norm(x.float(), range(x.ndim)[axis:], scale.float(), epsilon), scale.dtype)


@operator("InstanceNormalization")
@in_float32
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = EPSILON) -> Tensor:
    return _affine(layers.standardise(x, range(2, x.ndim), epsilon)[0], *_by_channel(x, scale, bias))


@operator("GroupNormalization")
@in_float32
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = EPSILON, stash_type: int = 1
) -> Tensor:
    """Before opset 21 there is a scale for each group, and since then one for each channel."""
    y = layers.standardise(x.reshape(len(x), num_groups, -1), [2], epsilon)[0].reshape(len(x), len(scale), -1)
    return _affine(y, *_by_channel(y, scale, bias)).reshape(x.shape)


@operator("BatchNormalization")
@in_float32
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = EPSILON,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: Literal[1] = 1,
) -> tuple[Tensor, ...]:
    if not training_mode:
        mean, gain, bias = _by_channel(x, mean, exact.divide(scale, layers.deviation(variance, epsilon)), bias)
        return (_affine(exact.subtract(x, mean), gain, bias),)
    y, *seen = layers.standardise(x, [0, *range(2, x.ndim)], epsilon)
    running = (old * momentum + new.flatten() * (1 - momentum) for old, new in zip((mean, variance), seen, strict=True))
    return _affine(y, *_by_channel(x, scale, bias)), *running


@operator("LpNormalization")
@in_float32
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm = REDUCTIONS[f"L{p}"](x, [axis])
    return exact.divide(x, norm.masked_fill(norm == 0, 1.0))


@operator("LRN")
@in_float32
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    across = windows.padded(x.movedim(1, -1).reshape(1, -1, x.shape[1]), [(size - 1) // 2], [size // 2])
    squares = exact.total_of_squares(windows.unfold(across, windows.Window([size], [1], [1])), [2])
    squares = squares.view(x.movedim(1, -1).shape).movedim(-1, 1)
    return exact.divide(x, exact.power(squares * (alpha / size) + bias, exact.number(beta, x)))


@operator("NegativeLogLikelihoodLoss")
@in_float32
def likelihood_loss(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: float = math.inf, reduction: Loss = "mean"
) -> Tensor:
    ignored = target == ignore_index
    target = target.masked_fill(ignored, 0)
    weight = x.new_ones(x.shape[1]) if weight is None else weight
    weights = OPERATORS["Gather"](weight, target).masked_fill(ignored, 0.0)
    losses = -gather_elements(x, target.unsqueeze(1), axis=1).squeeze(1).masked_fill(ignored, 0.0) * weights
    if reduction == "none":
        return losses
    every: Sequence[int] = range(losses.ndim)
    total = exact.total(losses, every)
    return (total if reduction == "sum" else exact.divide(total, exact.total(weights, every))).reshape(())


@operator("SoftmaxCrossEntropyLoss")
@in_float32
def cross_entropy_loss(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: float = math.inf, reduction: Loss = "mean"
) -> tuple[Tensor, Tensor]:
    logs = layers.log_softmax(x, 1)
    return likelihood_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction), logs
