"""A layer's inputs as the byte rule sees them: its column scales, and the factor of their second moments."""

import torch
from torch import Tensor

from ...sparse_ops import seeded
from ...sparse_ops.byte_rule import COLUMN_SCALES, RUN, hadamard

DAMPING = 0.02
SILENT = 1e-30  # a sum of squared inputs, as after a layer or a norm of zeros
EXPONENT, FLOOR = 0.25, 0.1


def _floored(squares: Tensor, share: float) -> Tensor:
    """With a mean of about 1. The floor keeps a column that calibration never excites from being left free."""
    squares = squares / squares.mean().clamp(min=SILENT)
    return squares + share * squares.median() + 1e-9


def column_scales(weight_squares: Tensor, input_squares: Tensor) -> Tensor:
    """They give a column the same size among the weights as among the inputs. Their signs are seeded."""
    sizes = (_floored(weight_squares, FLOOR) / _floored(input_squares, FLOOR)) ** EXPONENT
    signs = seeded.integers((len(sizes),), 2, "signs").to(sizes.device) * 2 - 1
    return (sizes.clamp(*COLUMN_SCALES) * signs).bfloat16()


def mixed_weights(weight: Tensor, scales: Tensor) -> Tensor:
    return hadamard(weight / (scales.float() * RUN))


def mixed_moments(moments: Tensor, scales: Tensor) -> Tensor:
    """Of the transformed inputs, damped column by column. It overwrites `moments`."""
    size = moments.diagonal().mean().clamp(min=SILENT)
    moments.diagonal().add_(_floored(moments.diagonal(), FLOOR) * size, alpha=DAMPING)
    mixed = hadamard(moments.mul_(scales.float()).mul_(scales.float()[:, None]))
    for columns in mixed.split(8 * RUN, 1) if len(mixed) == mixed.shape[1] else ():
        columns.copy_(hadamard(columns.T).T)
    mixed = mixed if len(mixed) == mixed.shape[1] else hadamard(mixed.T)
    mixed.diagonal().mul_(1 + 1e-4)  # for the padding, and for float32's own errors
    return mixed


def cholesky(moments: Tensor) -> Tensor:
    """With more damping for as long as rounding leaves it indefinite."""
    while (result := torch.linalg.cholesky_ex(moments)).info:
        moments.diagonal().mul_(1.01).add_(SILENT)
    return result.L
