"""The second rule for a product, in which both operands are int8. Like arithmetic.py, this is the specification.

Eight bits hold a token only once its few huge columns are spread out. So the input is scaled column by column, and
each run of 64 columns is mixed by a Hadamard transform. The weights were transformed the opposite way.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from .arithmetic import PEAK, Quantised, divide, flush, peak_gain

RUN = 64  # its sums of integers up to 2^18 are exact in float32
LARGEST = 127.0  # of either operand; 127 · 127 · 2^17 fits int32
COLUMN_SCALES = 2.0**-20, 2.0**20  # the range of their magnitudes, in which no subnormal input matters


@cache
def signs() -> list[list[int]]:
    """The Hadamard matrix. It is symmetric, and its square is 64 times the identity."""
    return [[(-1) ** (row & column).bit_count() for column in range(RUN)] for row in range(RUN)]


def hadamard(x: Tensor) -> Tensor:
    """Of each run of x [..., n], which is padded with zeros to whole runs."""
    runs = pad(x, (0, -x.shape[-1] % RUN)).unflatten(-1, (-1, RUN))
    return (runs @ x.new_tensor(signs())).flatten(-2)


def quantise(x: Tensor, column_scales: Tensor) -> Quantised:
    """Vectors [..., n] to integers [..., padded n] of at most `LARGEST`."""
    scaled = x * column_scales.float()
    gain = peak_gain(scaled)
    mixed = hadamard((scaled * gain).round().double()).float()
    step = divide(mixed.abs().amax(-1, keepdim=True).clamp(min=PEAK), LARGEST)
    return Quantised((mixed / step).round().to(torch.int16), step / gain)


def restore(integers: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    """Rows of weights [..., padded n] as they act on the input itself: float32 [..., n]."""
    mixed = hadamard(integers.double())[..., : len(column_scales)].float()
    return flush((mixed * row_scales.unsqueeze(-1)) * column_scales.float())
