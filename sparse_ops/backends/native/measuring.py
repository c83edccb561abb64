"""What a format's check asks of the native core."""

import torch

from ...formats.packed import Packed
from .assembler import Op, matrix_operands
from .eager import Native


def largest_block(matrix: Packed) -> float:
    """The largest squared norm among the blocks of a grouped matrix's integers, to the nearest float32.

    It is infinite if a group's levels, used or not, do not all fit int16.
    """
    rows, others = torch.arange(matrix.rows, device="cpu"), [None, *matrix_operands(matrix)]
    return float(Native().emit(Op.MEASURE, matrix.sizes, rows, 1, others).max())
