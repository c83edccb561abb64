"""The dense formats with their zeros left out."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import arithmetic
from ..errors import BadInput
from .codes import BLOCK_NORM, FP8_LEVELS, FP8_UNIT, LARGEST, Codes, listed_levels, rounded_product
from .dense import GROUP, Dense8, Dense16
from .packed import WORD, Narrow, Tensors, check_form, padded, row_chunks
from .runs import Runs

RUNS = tuple(f"runs.{field}" for field in Runs._fields)


class Sparse16(Dense16):
    """`values` holds the non-zeros in row order, and `mask`, uint8 [rows, padded columns / 8], their places.

    The lowest bit comes first. `row_offsets`, int64 [rows + 1], is derived.
    """

    TAG, SPARSE = 1, True
    STORED: ClassVar[tuple[str, ...]] = ("values", "scales", "mask")
    OPERANDS: ClassVar[tuple[str, ...]] = ("mask", "row_offsets")

    @classmethod
    def without_zeros(cls, dense: Tensors) -> Tensors:
        kept = dense["values"] != 0
        mask = np.packbits(pad(kept, (0, -kept.shape[1] % WORD)).numpy(), axis=1, bitorder="little")
        return dense | {"values": dense["values"][kept], "mask": torch.from_numpy(mask)}

    @classmethod
    def encode(cls, weight: Tensor) -> Tensors:
        return cls.without_zeros(cls.round(weight))

    @classmethod
    def row_counts(cls, tensors: Tensors) -> Tensor:
        mask = tensors["mask"].cpu().contiguous().view(torch.uint8).numpy().reshape(len(tensors["mask"]), -1)
        words = mask.view(np.uint8 if mask.shape[1] % 8 else np.uint64)
        return torch.from_numpy(np.bitwise_count(words).sum(1, dtype=np.int64))

    def check(self) -> Self:
        mask, width = self.tensors["mask"], padded(self.columns)
        check_form("mask", mask, torch.uint8, self.rows, width // 8)
        if self.rows * self.columns > arithmetic.MAX_FACTOR:
            raise BadInput(f"a sparse matrix is {self.rows}×{self.columns}; it may have at most 2^30 entries")
        last_word = np.unpackbits(mask[:, -8:].cpu().numpy(), axis=1, bitorder="little")
        if last_word[:, WORD - width + self.columns :].any():
            raise BadInput(f"the mask has bits beyond its {self.columns} columns")
        offsets = pad(self.row_counts({"mask": mask}).cumsum(0), (1, 0)).to(mask.device)
        return super(Sparse16, self.holding(row_offsets=offsets)).check()

    def pattern(self, rows: slice = slice(None)) -> Tensor:
        """True where a value is stored."""
        mask = self.tensors["mask"][rows]
        bits = mask.new_tensor([1 << bit for bit in range(8)])
        return (mask.unsqueeze(2) & bits).flatten(1)[:, : self.columns] != 0

    def _values_of(self, rows: slice) -> Tensor:
        first, last, _ = rows.indices(self.rows)
        return self.values[int(self.tensors["row_offsets"][first]) : int(self.tensors["row_offsets"][last])]

    def _values_shape(self) -> tuple[int, ...]:
        return (int(self.tensors["row_offsets"][-1]),)

    def _dense_values(self, rows: slice | Tensor) -> Tensor:
        assert isinstance(rows, slice)
        kept = self.pattern(rows)
        return self.values.new_zeros(kept.shape).masked_scatter_(kept, self._values_of(rows))

    def _stored_values(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        units = self.tensors["mask"][rows].cpu().contiguous().numpy().view(f"u{self.UNIT // 8}")
        return self._values_of(rows).cpu().numpy(), np.bitwise_count(units)

    @cached_property
    def runs(self) -> Runs:
        """What a GPU reads: those that `to` made, or else new ones beside the scales."""
        if RUNS[0] in self.tensors:
            return Runs(*(self.tensors[name] for name in RUNS))
        there = self.stored_on(self.scales.device)
        return Runs.of(map(there.integers, row_chunks(self.rows, self.columns, there.scales.is_cuda)))

    def stored_on(self, device: torch.device | str) -> Self:
        return replace(self, tensors={name: x.to(device) for name, x in self.tensors.items() if name not in RUNS})

    def to(self, device: torch.device | str) -> Self:
        """For a GPU, all the stored tensors but the scales stay on the host."""
        if torch.device(device).type != "cuda":
            return self.stored_on(device)
        host = self.stored_on("cpu").holding(scales=self.scales.to(device))
        return host.holding(**dict(zip(RUNS, host.runs, strict=True)))


class Sparse8(Sparse16, Dense8):
    TAG = 3
    STORED, OPERANDS = ("values", "scales", "mask", "multipliers"), ("multipliers", "mask", "row_offsets")

    @classmethod
    def of(cls, given: Codes) -> Self:
        """From codes with one step a row and no offsets, which it holds exactly."""
        (rows, columns), scales = given.codes.shape, arithmetic.flush(given.terms[:, 0, 0])
        ones = torch.ones(rows, padded(columns) // GROUP, dtype=torch.uint8)
        values = (given.codes - 2 ** (given.bits - 1)).view(torch.int8)
        return cls.checked(columns, cls.without_zeros({"values": values, "scales": scales, "multipliers": ones}))


class SparseFp8(Sparse16):
    """`values` is the bytes of E4M3. An integer is the `rounded_product` of its level and its row's int16 `gains`."""

    TAG, BITS, VERSION = 7, 8, 2
    STORED, OPERANDS = ("values", "scales", "mask", "gains"), ("gains", "levels", "mask", "row_offsets")
    VALUE = torch.uint8

    @classmethod
    def _rows(cls, given: Codes, rows: slice) -> Tensors:
        real, codes = given.terms[rows, 0, :1] * FP8_UNIT, given.codes[rows]
        least = arithmetic.divide(real.abs(), LARGEST - 1.0)
        scales = torch.maximum(arithmetic.quantise(given.sorted_floats(rows), BLOCK_NORM).scale, least)
        gains = (real / scales).round().short()
        return {"values": codes * (codes != 128), "scales": scales[:, 0], "gains": gains[:, 0]}  # 128 is -0

    @classmethod
    def of(cls, given: Codes) -> Self:
        """From FP8 codes with one step a row."""
        parts = [cls.without_zeros(cls._rows(given, rows)) for rows in row_chunks(*given.codes.shape)]
        return cls.joined(given.codes.shape[1], parts)

    @classmethod
    def round(cls, weight: Tensor) -> Tensors:
        steps = arithmetic.divide(weight.abs().amax(1, keepdim=True), 448.0).clamp(min=arithmetic.TINY)
        return cls._rows(Codes.of_fp8((weight / steps).to(torch.float8_e4m3fn), weight.shape[1], steps), slice(None))

    def check(self) -> Self:
        check_form("gains", self.tensors["gains"], torch.int16, self.rows)
        with torch.inference_mode(False):
            levels = torch.tensor(FP8_LEVELS, dtype=torch.int16, device=self.scales.device)
        return super(SparseFp8, self.holding(levels=levels)).check()

    def _scaled(self, values: Tensor, gains: Tensor) -> Tensor:
        return rounded_product(listed_levels(self.tensors["levels"].to(values.device))[values.int()], gains)

    def integers(self, rows: slice | Tensor = slice(None)) -> Tensor:
        return self._scaled(self._dense_values(rows), self.tensors["gains"][rows, None])

    def narrow(self, rows: slice) -> Narrow:
        gains = self.tensors["gains"][rows, None].expand(-1, padded(self.columns) // WORD)
        codes = self._dense_values(rows).view(torch.int8)
        return Narrow(codes, WORD, gains, 1, levels=listed_levels(self.tensors["levels"]))

    def _stored_integers(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        values, counts = self._stored_values(rows)
        gains = self.tensors["gains"][rows].cpu().numpy().repeat(counts.sum(1, dtype=np.int64))
        return self._scaled(torch.from_numpy(values), torch.from_numpy(gains)).numpy(), counts
