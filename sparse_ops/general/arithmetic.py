"""Sums and products for general models, in plain torch. This is the specification, with formulas.py.

Terms are first rounded to a grid, a power of two chosen so that float64 holds every partial sum exactly. So the order
of the additions cannot matter. Changing any line here changes every stored hash.
"""

import torch
from torch import Tensor

VERSION = 1

SUM_BITS = 36  # of the largest term, where the sum is short enough
NORM_BITS = 26
MAX_WIDTH = 2**22  # up to here the sum of squares, which is itself on a grid, errs by less than MARGIN allows
MARGIN = 65 / 64
MAX_EXPONENT = 300  # beyond any float32's square; it keeps a grid finite where a vector holds 0, infinity or NaN


def exponent(x: Tensor) -> Tensor:
    """floor(log2 |x|) of float64, as int64."""
    return (((x.view(torch.int64) >> 52) & 2047) - 1023).clamp(-MAX_EXPONENT, MAX_EXPONENT)


def snap(x: Tensor, step: Tensor) -> Tensor:
    """Rounds float64 to the nearest multiple of 2^step, ties to even."""
    shift = ((step + 1023 + 52) << 52).view(torch.float64) * 1.5
    return (x + shift).sub_(shift)


def sum_step(peak: Tensor, terms: int) -> Tensor:
    return exponent(peak) + (1 - min(SUM_BITS, 53 - (terms - 1).bit_length()))


def summable(x: Tensor, axis: int) -> Tensor:
    """float64 on a grid where any sum along the axis is exact."""
    return snap(x, sum_step(x.abs().amax(axis, keepdim=True), x.shape[axis]))


def total(x: Tensor, squared: bool) -> Tensor:
    """float32 [outer, terms, inner] to [outer, inner]."""
    x = x.double()
    return summable(x * x if squared else x, 1).sum(1).float()


def multipliable(x: Tensor, axis: int) -> Tensor:
    """float64 on a grid where each vector's norm is 2^25.5 to 2^26.5 steps.

    By Cauchy–Schwarz, no partial sum of the product of two such vectors reaches 2^53 of its own steps.
    """
    x = x.double()
    squares = summable(x * x, axis).sum(axis, keepdim=True)
    return snap(x, ((exponent(squares * MARGIN) + 1) >> 1) - NORM_BITS)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of float32 matrices, or of batches of them."""
    return torch.matmul(multipliable(a, -1), multipliable(b, -2)).add_(0.0).float()  # adding 0 turns -0 to +0


def running_total(x: Tensor, axis: int) -> Tensor:
    return summable(x.double(), axis).cumsum(axis).float()


def scattered_total(x: Tensor, targets: Tensor, count: int) -> Tensor:
    """Adds each row of x [rows, width] into the row of [count, width] that `targets` names."""
    used, places, repeats = targets.unique(return_inverse=True, return_counts=True)
    x, zeros = x.double(), x.new_zeros(len(used), x.shape[1], dtype=torch.float64)
    peak = zeros.scatter_reduce(0, places[:, None].expand_as(x), x.abs(), "amax")
    sums = zeros.index_add(0, places, snap(x, sum_step(peak, int(repeats.max()))[places])).float()
    return sums.new_zeros(count, x.shape[1]).index_copy_(0, used, sums)
