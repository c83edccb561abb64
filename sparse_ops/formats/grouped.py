"""Other tools' codes, kept as they are, under the 16-bit rule: an integer is `level ⊗ multiplier + offset`.

⊗ is `rounded_product`. A whole-number multiplier would keep only 5 bits beside a code of 8.
"""

from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import arithmetic
from ..errors import BadInput
from .bit_planes import PLANES, pack_codes, unpack_codes
from .codes import BLOCK_NORM, FP8_LEVELS, FP8_UNIT, GROUPS, LARGEST, ONE, Codes, listed_levels, rounded_product, spread
from .packed import WORD, Narrow, Packed, Tensors, by_rows, check_finite, check_form, padded


def _interleaved(codes: Tensor) -> Tensor:
    """As words [..., words, 64], each transposed as 8×8. So the j-th pair of codes is in the word's group j mod 4."""
    return codes.unflatten(-1, (-1, 8, 8)).mT.flatten(-2)


def _levels(given: Codes) -> tuple[Tensor, float]:
    """As they are stored, and the value that 2^15 stands for."""
    if given.levels is None:
        return torch.zeros(0, dtype=torch.int16), 2.0 ** (given.bits - 1)
    if given.bits == 8:
        return torch.tensor(FP8_LEVELS, dtype=torch.int16), FP8_UNIT
    unit = float(given.levels.abs().max()) * ONE / LARGEST or 1.0
    return torch.tensor([round(x / unit * ONE) for x in given.levels.tolist()], dtype=torch.int16), unit


def _encode_rows(given: Codes, rows: slice) -> Tensors:
    columns, (levels, unit) = given.codes.shape[1], _levels(given)
    check_finite(floats := given.sorted_floats(rows), "the weight")
    real = given.terms[rows] if given.blocks is None else given.blocks[rows] * 128.0  # a byte is 128ths of its block's
    units = real.new_tensor([[unit], [1.0]])[: real.shape[1]]
    real, (multipliers, *offsets) = real * units, (given.real_terms(rows) * units).unbind(1)
    reach = multipliers.abs() + (multipliers + offsets[0]).abs() if offsets else multipliers.abs()
    least = arithmetic.divide(torch.cat([real.abs().flatten(1), reach], 1).amax(1, keepdim=True), BLOCK_NORM)
    scales = torch.maximum(arithmetic.quantise(floats, BLOCK_NORM).scale, least)
    whole = (real / scales[..., None]).round().short()
    groups, blocks = (whole, whole[..., :0]) if given.blocks is None else (given.terms[rows], whole)
    signed = given.codes[rows] ^ (0 if len(levels) else 2 ** (given.bits - 1))
    return {
        "values": pack_codes(_interleaved(pad(signed, (0, padded(columns) - columns))), given.bits),
        "scales": scales[:, 0],
        "groups": pad(groups, (0, -(-padded(columns) // given.group) - groups.shape[2])),
        "blocks": blocks,
    }


def _encode(given: Codes) -> Tensors:
    order = torch.zeros(0, dtype=torch.int32) if given.order is None else given.order.int()
    rows, columns = given.codes.shape
    return by_rows(rows, columns, partial(_encode_rows, given)) | {"levels": _levels(given)[0], "order": order}


class Grouped(Packed):
    """docs/formats.md describes its tensors. One that a matrix has no use for is empty."""

    TAG, BITS, VERSION = 6, 4, 2  # BITS is `encode`'s; a matrix shows its own by its shape
    STORED: ClassVar[tuple[str, ...]] = ("values", "scales", "groups", "blocks", "levels", "order")
    OPERANDS: ClassVar[tuple[str, ...]] = STORED[2:]
    STREAMED = ("values", "groups", "blocks")
    BY_COLUMN = ("levels", "order")

    @classmethod
    def of(cls, given: Codes) -> Self | None:
        """None if the kernels cannot take groups of that size."""
        if (fitting := given.regrouped()) is None:
            return None
        if fitting.bits not in PLANES:  # the next width holds the same levels
            middle = 2 ** (fitting.bits - 1) * (fitting.terms.shape[1] == 1)
            fitting = replace(fitting, codes=fitting.codes + middle, bits=fitting.bits + 1)
        return cls.checked(given.codes.shape[1], _encode(fitting))

    @classmethod
    def encode(cls, weight: Tensor) -> Tensors:
        """To the nearest of 15 levels, in groups of 32."""
        peaks = pad(weight, (0, -weight.shape[1] % 32)).unflatten(1, (-1, 32)).abs().amax(2)
        steps = arithmetic.divide(peaks, 7.0).clamp(min=arithmetic.TINY)
        codes = ((weight / spread(steps, 32, weight.shape[1])).round() + 8).byte()
        return _encode(Codes(codes, cls.BITS, 32, steps[:, None]))

    @property
    def bits(self) -> int:
        return self.values.shape[-1] // 8

    @property
    def stored(self) -> int:
        return self.rows * self.columns

    @property
    def group(self) -> int:
        count = self.tensors["groups"].shape[-1]
        return next((size for size in GROUPS if -(-padded(self.columns) // size) <= count), GROUPS[-1])

    @property
    def order(self) -> Tensor | None:
        return self.tensors["order"] if len(self.tensors["order"]) else None

    @property
    def sizes(self) -> tuple[int, ...]:
        return *super().sizes, self.group, *self.tensors["blocks"].shape[1:]

    def check(self) -> Self:
        from ..backends.native.measuring import largest_block  # torch would unpack every weight at each load

        groups, blocks, levels, order = (self.tensors[name] for name in self.OPERANDS)
        width, bits = padded(self.columns), self.bits if self.values.ndim and self.bits in PLANES else self.BITS
        parts, group = (2 if groups.shape[1] == 2 else 1, self.group) if groups.ndim == 3 else (1, GROUPS[0])
        check_form("values", self.values, torch.uint8, self.rows, width // WORD, 8 * bits)
        check_form(
            "groups", groups, torch.int8 if blocks.numel() else torch.int16, self.rows, parts, -(-width // group)
        )
        check_form("blocks", blocks, torch.int16, self.rows, parts, blocks.numel() and -(-width // arithmetic.BLOCK))
        check_form("levels", levels, torch.int16, levels.numel() and {(4, 1): 16, (8, 1): 32}.get((bits, parts), 0))
        check_form("order", order, torch.int32, order.numel() and self.columns)
        if blocks.numel() and group > arithmetic.BLOCK:
            raise BadInput(f"its groups of {group} columns are wider than their blocks")
        if not torch.equal(order.sort().values.cpu(), torch.arange(len(order), dtype=torch.int32)):
            raise BadInput("order does not name each column once")
        if any(x.numel() and int(x.min()) == -ONE for x in (groups, blocks, levels)):
            raise BadInput("a multiplier, an offset or a level is -2^15, on whose square processors disagree")
        if largest_block(self.stored_on("cpu")) >= 2**30:
            raise BadInput(
                "a level, or the norm of a block of its weights, reaches 2^15, so the kernels' sums could overflow"
            )
        return self

    def stored_on(self, device: torch.device | str) -> Self:
        return replace(self, tensors={name: x.to(device).contiguous() for name, x in self.tensors.items()})

    def _codes(self, rows: slice | Tensor) -> Tensor:
        return _interleaved(unpack_codes(self.values[rows]).flatten(-2)).flatten(-2)[..., : self.columns]

    def _terms(self, rows: slice | Tensor) -> Tensor:
        terms, blocks = self.tensors["groups"][rows], self.tensors["blocks"]
        if not blocks.numel():
            return terms
        return rounded_product(
            terms.short() << 8, spread(blocks[rows], arithmetic.BLOCK // self.group, terms.shape[-1])
        )

    def integers(self, rows: slice | Tensor = slice(None)) -> Tensor:
        codes, table = self._codes(rows), self.tensors["levels"]
        levels = listed_levels(table)[codes.int()] if len(table) else codes.short() << 16 - self.bits
        multipliers, *offsets = spread(self._terms(rows), self.group, self.columns).unbind(-2)
        products = rounded_product(levels, multipliers)
        return products.add_(multipliers).add_(*offsets) if offsets else products

    def narrow(self, rows: slice) -> Narrow:
        group, codes, table = min(self.group, WORD), self._codes(rows), self.tensors["levels"]
        multipliers, *rest = spread(self._terms(rows), self.group // group, padded(self.columns) // group).unbind(-2)
        offsets = multipliers + rest[0] if rest else None
        if not len(table):
            return Narrow((codes << 8 - self.bits).view(torch.int8), group, multipliers, 2**8, offsets)
        levels = listed_levels(table)
        return Narrow(codes.view(torch.int8), group, multipliers, 1, offsets, pad(levels, (0, 256 - len(levels))))
