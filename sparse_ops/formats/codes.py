"""A layer as another tool quantised it: small codes, with a step and perhaps an offset for each group of columns."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from .. import arithmetic
from ..errors import BadInput
from .packed import check_finite, row_chunks

GROUPS = (16, 32, 64, 128, 256, 512)  # the sizes that the kernels take
ONE, LARGEST = 2**15, 2**15 - 1
BLOCK_NORM = 32680.0  # rounding the level, the terms and their product adds under 5 to a weight, and 80 to a norm
# E4M3 as a product. The high half of its byte gives the sign and a power of 4, and the low half the rest.
FP8_LEVELS = [sign * 4**i for sign in (1, -1) for i in range(8)] + [(8 + i % 8) << (10 + i // 8) for i in range(16)]
FP8_UNIT = 1024.0  # the value that a level of 2^15 would stand for
FP8_BINADE = 9  # `frexp`'s exponent of the largest value, 448


@cache
def fp8_levels() -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float()


def rounded_product(a: Tensor, b: Tensor) -> Tensor:
    """a · b / 2^15 of int16, with halves going up, which is one instruction on x86 and on Arm."""
    return (a.int() * b).add_(ONE // 2).bitwise_right_shift_(15).short()


def listed_levels(stored: Tensor) -> Tensor:
    """Each code's, from 16 of them, or from the two lists of 16 whose products they are."""
    return stored if len(stored) == 16 else rounded_product(stored[:16, None], stored[16:]).flatten()


def spread(x: Tensor, size: int, length: int) -> Tensor:
    """Each entry of the last axis `size` times, as far as `length`."""
    return x.unsqueeze(-1).expand(*x.shape, min(size, length)).flatten(-2)[..., :length]


@dataclass(frozen=True)
class Codes:
    """A weight is its group's step times its level, plus its group's offset if there are any.

    The level is `levels[code]` if they are listed. Else it is the code where there are offsets, and the code less
    2^(bits - 1) where there are none.
    """

    codes: Tensor  # uint8 [rows, columns]
    bits: int
    group: int  # columns
    terms: Tensor  # [rows, 1 or 2, groups]: the steps, and any offsets; float32, or int8 where there are `blocks`
    blocks: Tensor | None = None  # float32 [rows, 1 or 2, blocks]: what multiplies the terms of 256 columns
    levels: Tensor | None = None  # float32 [16], or `fp8_levels()`
    order: Tensor | None = None  # int64 [columns]: the layer's column that each one here is

    def __post_init__(self) -> None:
        rows, columns = self.codes.shape
        if (found := (len(self.terms), self.terms.shape[2])) != (wanted := (rows, -(-columns // self.group))):
            raise BadInput(
                f"it has {found[0]}×{found[1]} scales, but groups of {self.group} need {wanted[0]}×{wanted[1]}"
            )
        check_finite(self.terms if self.blocks is None else self.blocks, "a scale or an offset")

    @classmethod
    def with_zeros(cls, codes: Tensor, bits: int, group: int, steps: Tensor, zeros: Tensor | None) -> Self:
        """A weight is `step × (code − zero)`. With no `zeros`, they are in the middle."""
        steps = steps.float()
        if zeros is not None and zeros.shape != steps.shape:
            raise BadInput(f"it has {list(steps.shape)} scales, but {list(zeros.shape)} zero points")
        if zeros is None or (zeros == 2 ** (bits - 1)).all():
            return cls(codes, bits, group, steps[:, None])
        return cls(codes, bits, group, torch.stack([steps, -steps * zeros], 1))

    @classmethod
    def of_fp8(cls, values: Tensor, group: int, steps: Tensor) -> Self:
        """The kernels round the smallest levels. So each row is first doubled as often as it can be, which is exact."""
        given = cls(values.view(torch.uint8), 8, group, steps.float()[:, None], levels=fp8_levels())
        codes, gains = torch.empty_like(given.codes), given.terms.new_empty(len(values), 1)
        for rows in row_chunks(*values.shape):
            check_finite(floats := values[rows].float(), "its FP8 weight")
            fraction, exponent = floats.abs().amax(1, keepdim=True).frexp()
            gains[rows] = 1 << (FP8_BINADE - exponent - (fraction > 448 / 512).int())
            codes[rows] = (floats * gains[rows]).to(values.dtype).view(torch.uint8)
        return replace(given, codes=codes, terms=given.terms / gains[:, None])

    def in_groups(self, of_column: Tensor) -> Self:
        """Where each column names its group. They are sorted, so that every group's columns are together."""
        groups, order = of_column.long().sort(stable=True)
        if not torch.equal(groups, torch.arange(self.codes.shape[1]) // self.group):
            raise BadInput(f"its g_idx does not put {self.group} columns in each group")
        return self if torch.equal(groups, of_column) else replace(self, codes=self.codes[:, order], order=order)

    def regrouped(self) -> Self | None:
        """In groups of a size that the kernels take, if there is one."""
        if self.blocks is not None:
            return self
        columns = self.codes.shape[1]
        size = GROUPS[-1] if self.group >= columns else math.gcd(self.group, GROUPS[-1])
        if size not in GROUPS:
            return None
        return replace(self, group=size, terms=self.terms[..., torch.arange(0, columns, size) // self.group])

    def count_nonzero(self) -> int | None:
        """If the codes alone show the zeros."""
        if self.levels is not None:
            return int((self.codes & 127).count_nonzero()) if self.bits == 8 else None
        return int((self.codes != 2 ** (self.bits - 1)).count_nonzero()) if self.terms.shape[1] == 1 else None

    def real_terms(self, rows: slice) -> Tensor:
        if self.blocks is None:
            return self.terms[rows]
        return self.terms[rows] * spread(self.blocks[rows], arithmetic.BLOCK // self.group, self.terms.shape[2])

    def sorted_floats(self, rows: slice) -> Tensor:
        """With the columns as the codes have them."""
        codes = self.codes[rows]
        step, *offset = spread(self.real_terms(rows), self.group, codes.shape[1]).unbind(1)
        if self.levels is not None:
            return self.levels[codes.int()].mul_(step)
        return codes.float().mul_(step).add_(*offset) if offset else codes.float().sub_(2 ** (self.bits - 1)).mul_(step)

    def floats(self) -> Tensor:
        result = self.codes.new_empty(self.codes.shape, dtype=torch.float32)
        for rows in row_chunks(*result.shape):
            result[rows, slice(None) if self.order is None else self.order] = self.sorted_floats(rows)
        return result
