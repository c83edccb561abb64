"""Version 1 of the sums and products, which only its receipts use.

Terms are first rounded to a grid, a power of two chosen so that float64 holds every partial sum exactly. The grid
comes from a whole vector, so a term of weight zero can move it. Changing any line here breaks those receipts.
"""

import torch
from torch import Tensor

from .arithmetic import exponent, snap

VERSION = 1

SUM_BITS = 36  # of the largest term, where the sum is short enough
NORM_BITS = 26
MARGIN = 65 / 64  # for the error of the sum of squares, which is itself on a grid


def _sum_step(peak: Tensor, terms: int) -> Tensor:
    return exponent(peak) + (1 - min(SUM_BITS, 53 - (terms - 1).bit_length()))


def _summable(x: Tensor, axis: int) -> Tensor:
    return snap(x, _sum_step(x.abs().amax(axis, keepdim=True), x.shape[axis]))


def total(x: Tensor, squared: bool) -> Tensor:
    x = x.double()
    return _summable(x * x if squared else x, 1).sum(1).float()


def _multipliable(x: Tensor, axis: int) -> Tensor:
    """Each vector's norm is 2^25.5 to 2^26.5 steps. By Cauchy–Schwarz, no partial sum of a product reaches 2^53."""
    x = x.double()
    squares = _summable(x * x, axis).sum(axis, keepdim=True)
    return snap(x, ((exponent(squares * MARGIN) + 1) >> 1) - NORM_BITS)


def product(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(_multipliable(a, -1), _multipliable(b, -2)).add_(0.0).float()  # adding 0 turns -0 to +0


def running_total(x: Tensor, axis: int) -> Tensor:
    return _summable(x.double(), axis).cumsum(axis).float()


def scattered_total(x: Tensor, targets: Tensor, count: int) -> Tensor:
    used, places, repeats = targets.unique(return_inverse=True, return_counts=True)
    x, zeros = x.double(), x.new_zeros(len(used), x.shape[1], dtype=torch.float64)
    peak = zeros.scatter_reduce(0, places[:, None].expand_as(x), x.abs(), "amax")
    sums = zeros.index_add(0, places, snap(x, _sum_step(peak, int(repeats.max()))[places])).float()
    return sums.new_zeros(count, x.shape[1]).index_copy_(0, used, sums)
