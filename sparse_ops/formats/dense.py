"""Dense weights of 16 and 8 bits. Every block of a row's integers has a norm below 2^15."""

from functools import reduce
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import arithmetic
from ..errors import BadInput
from .packed import WORD, Narrow, Packed, Tensors, check_form, padded, row_chunks

GROUP = 16  # columns that share a multiplier
NARROW_BLOCK_NORM = 30700.0  # steps of up to 245 can add 1,960 to a block's norm
TRIES = 4  # multipliers tried for each group


class Dense16(Packed):
    """`values` is int16 [rows, columns]."""

    TAG, BITS = 0, 16
    STORED: ClassVar[tuple[str, ...]] = ("values", "scales")
    VALUE, UNIT = torch.int16, WORD  # UNIT is the columns whose values `_stored_values` counts together

    @classmethod
    def round(cls, weight: Tensor) -> Tensors:
        """With dense values."""
        integers, scale = arithmetic.quantise(weight)
        return {"values": integers, "scales": scale[:, 0]}

    @classmethod
    def encode(cls, weight: Tensor) -> Tensors:
        return cls.round(weight)

    def check(self) -> Self:
        check_form("values", self.values, self.VALUE, *self._values_shape())
        if any(self._block_squares(rows).max(initial=0) >= 2**30 for rows in row_chunks(self.rows, self.columns)):
            raise BadInput("a block of its weights has a norm of 2^15 or more, so the kernels' sums could overflow")
        return self

    def integers(self, rows: slice | Tensor = slice(None)) -> Tensor:
        return self._dense_values(rows)

    def _values_shape(self) -> tuple[int, ...]:
        return self.rows, self.columns

    def _dense_values(self, rows: slice | Tensor) -> Tensor:
        return self.values[rows]

    def _stored_values(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """These rows' values in a line, and how many of them each `UNIT` of columns has: [rows, units]."""
        in_a_row = (self.columns - np.arange(0, padded(self.columns), self.UNIT)).clip(0, self.UNIT)
        return self.values[rows].flatten().cpu().numpy(), np.tile(in_a_row, (rows.stop - rows.start, 1))

    def _stored_integers(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        return self._stored_values(rows)

    def _block_squares(self, rows: slice) -> np.ndarray:
        """The squared norms of these rows' blocks, leaving out empty ones. Nothing is expanded."""
        integers, counts = self._stored_integers(rows)
        firsts = np.arange(0, counts.shape[1], arithmetic.BLOCK // self.UNIT)
        sizes = np.add.reduceat(counts, firsts, axis=1, dtype=np.int64).ravel()
        return np.add.reduceat(np.square(integers, dtype=np.int64), (sizes.cumsum() - sizes)[sizes > 0])


class Dense8(Dense16):
    """An integer is an int8 value times one of the uint8 `multipliers` [rows, padded columns / GROUP]."""

    TAG, BITS = 2, 8
    STORED: ClassVar[tuple[str, ...]] = ("values", "scales", "multipliers")
    OPERANDS: ClassVar[tuple[str, ...]] = ("multipliers",)
    VALUE, UNIT = torch.int8, GROUP

    @classmethod
    def round(cls, weight: Tensor) -> Tensors:
        columns = weight.shape[1]
        integers, scale = arithmetic.quantise(weight, NARROW_BLOCK_NORM)
        groups = pad(integers.float(), (0, padded(columns) - columns)).unflatten(1, (-1, GROUP))
        least = arithmetic.divide(groups.abs().amax(2, keepdim=True), 127.0).ceil().clamp(min=1)

        def rank(extra: int) -> Tensor:
            """By squared error, and then by `extra`. These integers stay below 2^24, so float32 adds them exactly."""
            errors = (groups / (least + extra)).round_().mul_(least + extra).sub_(groups)
            return errors.square_().sum(2, keepdim=True) * TRIES + extra

        # In so small a group, a slightly coarser step often happens to fit better.
        multipliers = least + reduce(torch.minimum, map(rank, range(TRIES))) % TRIES
        values = (groups / multipliers).round().flatten(1)[:, :columns].to(torch.int8)
        return {"values": values, "scales": scale[:, 0], "multipliers": multipliers.squeeze(2).to(torch.uint8)}

    def check(self) -> Self:
        check_form("multipliers", self.tensors["multipliers"], torch.uint8, self.rows, padded(self.columns) // GROUP)
        return super().check()

    def integers(self, rows: slice | Tensor = slice(None)) -> Tensor:
        multipliers = self.tensors["multipliers"][rows].repeat_interleave(GROUP, -1)[..., : self.columns]
        return self._dense_values(rows).to(torch.int16) * multipliers

    def narrow(self, rows: slice) -> Narrow:
        return Narrow(self._dense_values(rows), GROUP, self.tensors["multipliers"][rows], 2**15)

    def _stored_integers(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        values, counts = self._stored_values(rows)
        return values * self.tensors["multipliers"][rows].cpu().numpy().ravel().repeat(counts.ravel()), counts
