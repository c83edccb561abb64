"""The formats of the byte rule: int8 weights, stored as they are or as codes of 2 to 6 bits."""

from dataclasses import replace
from functools import cache
from typing import ClassVar, Self

import torch
from torch import Tensor

from .. import arithmetic, byte_rule
from ..arithmetic import Quantised
from ..byte_rule import RUN
from ..errors import BadInput
from .bit_planes import pack_codes, unpack_codes
from .packed import Packed, Tensors, check_form, padded, row_chunks

MULTIPLIERS, SHIFTS = 32, 8
# By bits: how much of the curve is cubic, in hundredths, and how each multiplier falls from the last, in thousandths.
CURVES = {2: (19, 947), 3: (31, 962), 4: (37, 962), 5: (36, 965), 6: (36, 972)}


def _levels(bits: int) -> list[list[int]]:
    """In whole numbers, so that no machine has a say."""
    (cubic, fall), end = CURVES[bits], 2**bits * SHIFTS

    def level(multiplier: int, shift: int, code: int) -> int:
        place = 2 * (code * SHIFTS + shift) + 1 - end  # evenly spaced, between -end and end
        above = 127 * ((100 - cubic) * place * end**2 + cubic * place**3) * fall**multiplier
        below = 100 * end**3 * 1000**multiplier
        return (2 * above + below) // (2 * below)

    return [[level(*divmod(table, SHIFTS), code) for code in range(2**bits)] for table in range(MULTIPLIERS * SHIFTS)]


@cache
def levels(bits: int) -> Tensor:
    """int8 [256 tables, 64]. Each table rises through 2^bits levels, and then repeats, as a byte shuffle wants."""
    with torch.inference_mode(False):
        return torch.tensor(_levels(bits), dtype=torch.int8, device="cpu").repeat(1, RUN >> bits)


class Int8(Packed):
    """`values` is int8 [rows, padded columns], and `column_scales` is bfloat16 [columns]."""

    TAG, BITS, VERSION = 4, 8, 2
    STORED: ClassVar[tuple[str, ...]] = ("values", "scales", "column_scales")
    OPERANDS: ClassVar[tuple[str, ...]] = ("column_scales",)
    BY_COLUMN = ("column_scales",)

    @property
    def column_scales(self) -> Tensor:
        return self.tensors["column_scales"]

    @classmethod
    def round(cls, mixed: Tensor) -> Tensors:
        """Weights that are transformed already."""
        scales = arithmetic.divide(mixed.abs().amax(1, keepdim=True), byte_rule.LARGEST).clamp(min=arithmetic.TINY)
        return {"values": (mixed / scales).round().to(torch.int8), "scales": scales[:, 0]}

    @classmethod
    def encode(cls, weight: Tensor) -> Tensors:
        """With no calibration. `convert/quantize` does far better."""
        mixed = byte_rule.hadamard(weight.double()).float() * (1 / RUN)
        return cls.round(mixed) | {"column_scales": weight.new_ones(weight.shape[1], dtype=torch.bfloat16)}

    def _check_scales(self) -> None:
        check_form("column_scales", self.column_scales, torch.bfloat16, self.columns)
        (least, most), sizes = byte_rule.COLUMN_SCALES, self.column_scales.abs()
        if not ((sizes >= least) & (sizes <= most)).all():
            raise BadInput("column_scales holds a magnitude outside 2^-20 to 2^20")
        if not ((self.scales >= arithmetic.TINY) | (self.scales == 0)).all():
            raise BadInput("scales holds a value below 2^-60 that is not 0")

    def check(self) -> Self:
        self._check_scales()
        check_form("values", self.values, torch.int8, self.rows, padded(self.columns))
        if self.values.min() < -byte_rule.LARGEST:
            raise BadInput("values holds -128, so the kernels' sums could overflow")
        return self

    @property
    def stored(self) -> int:
        return self.rows * self.columns

    def stored_on(self, device: torch.device | str) -> Self:
        return replace(self, tensors={name: x.to(device).contiguous() for name, x in self.tensors.items()})

    def quantise_input(self, x: Tensor) -> Quantised:
        return byte_rule.quantise(x, self.column_scales)

    def integers(self, rows: slice | Tensor = slice(None)) -> Tensor:
        return self.values[rows].to(torch.int16)

    def floats(self, rows: slice | Tensor = slice(None)) -> Tensor:
        wanted = torch.arange(self.rows, device=self.scales.device)[rows] if isinstance(rows, slice) else rows
        flat = wanted.flatten()
        result = self.scales.new_empty(len(flat), self.columns)
        for some in row_chunks(len(flat), self.columns, result.is_cuda):
            result[some] = byte_rule.restore(self.integers(flat[some]), self.scales[flat[some]], self.column_scales)
        return result.view(*wanted.shape, self.columns)


class Coded(Int8):
    """`values` is uint8 [rows, runs, 8 · bits]. For each run, uint8 `tables` [rows, runs] picks a row of `levels`."""

    TAG, BITS = 5, 4  # `encode`'s; a matrix shows its own by its shape
    STORED: ClassVar[tuple[str, ...]] = (*Int8.STORED, "tables")
    OPERANDS: ClassVar[tuple[str, ...]] = ("column_scales", "tables", "levels")

    @property
    def bits(self) -> int:
        return self.values.shape[-1] // 8

    @classmethod
    def round(cls, mixed: Tensor) -> Tensors:
        """To the nearest level, of the narrowest table that reaches the run's peak."""
        rounded, table = super().round(mixed), levels(cls.BITS)[SHIFTS // 2 :: SHIFTS, : 2**cls.BITS].short()
        runs = rounded["values"].short().unflatten(1, (-1, RUN))
        chosen = (table[1:, -1] >= runs.abs().amax(2, keepdim=True)).sum(2)
        codes = (table[chosen][:, :, None] - runs[..., None]).abs().argmin(3).to(torch.uint8)
        tables = (chosen * SHIFTS + SHIFTS // 2).to(torch.uint8)
        return rounded | {"values": pack_codes(codes, cls.BITS), "tables": tables}

    def check(self) -> Self:
        self._check_scales()
        runs = padded(self.columns) // RUN
        bits = self.bits if self.values.ndim and self.bits in CURVES else self.BITS
        check_form("values", self.values, torch.uint8, self.rows, runs, 8 * bits)
        check_form("tables", self.tensors["tables"], torch.uint8, self.rows, runs)
        return self.holding(levels=levels(bits))

    def integers(self, rows: slice | Tensor = slice(None)) -> Tensor:
        tables = self.tensors["levels"][self.tensors["tables"][rows].int()]
        return tables.gather(-1, unpack_codes(self.values[rows]).long()).flatten(-2).to(torch.int16)
