"""Sums and products for general models, in plain torch. This is the specification, with formulas.py.

Each result is `float32(math.fsum(terms))`, and +0 for any zero: the exact sum of the exact terms, rounded to float64
and then to float32. So it depends on nothing but the terms that are not zero. All else here is a faster way to it: an
estimate with a bound on its error, which settles the result wherever both ends of that range round alike.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

VERSION = 2

MAX_WIDTH = 2**22
MAX_EXPONENT = 300  # beyond any float32's square; it keeps a grid finite where a vector holds 0, infinity or NaN
STRETCH = 1024  # terms of a product that one `matmul` adds, since its error bound grows with them
DOUBTFUL_TERMS = 2**22  # gathered at once


def exponent(x: Tensor) -> Tensor:
    """floor(log2 |x|) of float64, as int64."""
    return (((x.view(torch.int64) >> 52) & 2047) - 1023).clamp(-MAX_EXPONENT, MAX_EXPONENT)


def snap(x: Tensor, step: Tensor) -> Tensor:
    """Rounds float64 to the nearest multiple of 2^step, ties to even."""
    shift = ((step + 1023 + 52) << 52).view(torch.float64) * 1.5
    return (x + shift).sub_(shift)


def _sums(
    terms: Tensor, peak: Tensor, count: int, add: Callable[[Tensor], Tensor], terms_of: Callable[..., Tensor]
) -> Tensor:
    """`add` sums up to `count` float64 terms of up to `peak` for each result, and `terms_of(*place)` lists one's."""
    high = snap(terms, exponent(peak) + (count.bit_length() - 51))  # so coarse that any sum of these is exact
    low = (terms - high).nan_to_num_(0.0)
    head, tail, doubt = add(high), add(low), add(low.abs()) * (count * 2.0**-51)
    y = (head + (tail - doubt)).float()
    if (doubtful := y < (head + (tail + doubt)).float()).any():
        exact = [math.fsum(terms_of(*place).tolist()) for place in doubtful.nonzero().tolist()]
        y[doubtful] = terms.new_tensor(exact).float()
    return y.add_(0.0)


def _along_second_axis(x: Tensor) -> Tensor:
    return _sums(x, x.abs().amax(1, keepdim=True), x.shape[1], lambda part: part.sum(1), lambda i, j: x[i, :, j])


def total(x: Tensor, squared: bool) -> Tensor:
    """float32 [outer, terms, inner] to [outer, inner]."""
    x = x.double()
    return _along_second_axis(x * x if squared else x)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of float32 matrices, or of batches of them. float64 holds each term exactly."""
    a, b, length = a.double(), b.double(), a.shape[-1]
    near = a[..., :STRETCH] @ b[..., :STRETCH, :]
    for first in range(STRETCH, length, STRETCH):
        near += a[..., first : first + STRETCH] @ b[..., first : first + STRETCH, :]
    additions = min(length, STRETCH) + length // STRETCH + 2  # that any term goes through, and some to spare
    doubt = (a.square().sum(-1, True).sqrt() * (additions * 2.0**-52)) * b.square().sum(-2, True).sqrt()
    y, doubtful = near.float().add_(0.0), (near - doubt).float() < (near + doubt).float()
    rows, columns = (x.expand(*y.shape[:-2], -1, -1) for x in (a, b.mT))
    for places in doubtful.nonzero().split(max(1, DOUBTFUL_TERMS // length)):
        *batch, i, j = places.unbind(1)
        y[*batch, i, j] = _along_second_axis((rows[*batch, i] * columns[*batch, j])[..., None])[:, 0]
    return y


def running_total(x: Tensor, axis: int) -> Tensor:
    x = x.double().movedim(axis, -1)
    peak = x.abs().amax(-1, keepdim=True)
    y = _sums(x, peak, x.shape[-1], lambda part: part.cumsum(-1), lambda *place: x[*place[:-1], : place[-1] + 1])
    return y.movedim(-1, axis)


def scattered_total(x: Tensor, targets: Tensor, count: int) -> Tensor:
    """Adds each row of x [rows, width] into the row of [count, width] that `targets` names."""
    used, places = targets.unique(return_inverse=True)
    x, zeros = x.double(), x.new_zeros(len(used), x.shape[1], dtype=torch.float64)
    peak = zeros.scatter_reduce(0, places[:, None].expand_as(x), x.abs(), "amax")[places]
    sums = _sums(x, peak, len(x), lambda part: zeros.index_add(0, places, part), lambda i, j: x[places == i, j])
    return sums.new_zeros(count, x.shape[1]).index_copy_(0, used, sums)
