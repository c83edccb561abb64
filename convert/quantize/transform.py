"""A layer's inputs as the byte rule sees them: its column scales, and the factor of their second moments."""

import math

import torch
from torch import Tensor

from ...sparse_ops import BadInput, seeded
from ...sparse_ops.byte_rule import COLUMN_SCALES, RUN, hadamard

# Of each column's own moment, times the root of columns over tokens. It is far more than is usual: the correlations
# in a little text are mostly that text's own.
DAMPING = 2.5
SILENT = 1e-30  # a sum of squared inputs, as after a layer or a norm of zeros


def _floored(squares: Tensor) -> Tensor:
    """With a mean of about 1. The floor keeps a column that calibration never excites from being left free."""
    squares = squares / squares.mean().clamp(min=SILENT)
    return squares + 0.08 * squares.median() + 0.01 * squares.quantile(0.9) + 1e-12


def column_scales(weight_squares: Tensor, input_squares: Tensor, bits: int = 4) -> Tensor:
    """They bring a column's size among the inputs near its size among the weights. Their signs are seeded.

    They make the two equal only at 8 bits, where the inputs' own rounding counts most. For narrower codes that would
    overdo it, since rounding passes a large input's error on anyway.
    """
    inputs = _floored(input_squares)
    sizes = _floored(weight_squares * inputs) ** 0.25 / inputs ** (0.5 if bits == 8 else 0.4)
    signs = seeded.integers((len(sizes),), 2, "signs").to(sizes.device) * 2 - 1
    return ((sizes / sizes.median()).clamp(*COLUMN_SCALES) * signs).bfloat16()


def mixed_weights(weight: Tensor, scales: Tensor) -> Tensor:
    return hadamard(weight / (scales.float() * RUN))


def mixed_moments(moments: Tensor, scales: Tensor, tokens: int) -> Tensor:
    """Of the transformed inputs, damped column by column. It overwrites `moments`."""
    size = moments.diagonal().mean().clamp(min=SILENT)
    moments.diagonal().add_(_floored(moments.diagonal()) * size, alpha=DAMPING * math.sqrt(len(moments) / tokens))
    mixed = hadamard(moments.mul_(scales.float()).mul_(scales.float()[:, None]))
    mixed = hadamard(mixed.T)
    mixed.diagonal().mul_(1 + 1e-4)  # for the padding, and for float32's own errors
    return mixed


def cholesky(moments: Tensor) -> Tensor:
    """With more damping for as long as rounding leaves it indefinite."""
    for _ in range(100):
        factor, failed = torch.linalg.cholesky_ex(moments)
        if not failed:
            return factor
        moments.diagonal().mul_(1.05).add_(SILENT)
    raise BadInput("a layer's calibration inputs are too large for float32")
