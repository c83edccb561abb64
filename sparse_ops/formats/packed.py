"""What every weight format has: a row is a float32 scale times integers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from .. import arithmetic
from ..errors import BadInput
from . import huge_pages

WORD = 64  # columns; the kernels pad each row to a multiple
CHUNK = 2**20  # elements handled at once, so that temporaries stay small
GPU_CHUNK = 2**24

Tensors = dict[str, Tensor]  # by their names within a matrix


def padded(columns: int) -> int:
    return -(-columns // WORD) * WORD


def row_chunks(rows: int, columns: int, on_gpu: bool = False) -> Iterator[slice]:
    step = max(1, (GPU_CHUNK if on_gpu else CHUNK) // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def by_rows(rows: int, columns: int, make: Callable[[slice], Tensors]) -> Tensors:
    """Fills whole tensors a chunk at a time. Parts that waited among the temporaries would fragment the heap."""
    whole: Tensors = {}
    for some in row_chunks(rows, columns):
        for name, part in make(some).items():
            if name not in whole:
                whole[name] = part.new_empty(rows, *part.shape[1:])
            whole[name][some] = part
    return whole


def slack(columns: int) -> tuple[int, int]:
    """How many elements before the first value and after the last a kernel's whole-vector loads may touch."""
    return WORD, padded(columns) + WORD


def with_slack(values: Tensor, columns: int) -> Tensor:
    """`values`, moved if need be to storage that has `slack` to spare."""
    (before, after), first, count = slack(columns), int(values.storage_offset()), values.numel()
    room = values.untyped_storage().nbytes() // values.element_size() - first - count
    if values.is_contiguous() and first >= before and room >= after:
        return values
    return huge_pages.zeros(before + count + after, values)[before : before + count].view(values.shape).copy_(values)


def check_finite(x: Tensor, what: str) -> None:
    x = x.detach()
    if x.numel() and not all(
        abs(float(end)) <= arithmetic.MAX_VALUE for end in (x.T if x.ndim == 2 and x.T.is_contiguous() else x).aminmax()
    ):
        found = "a magnitude above 2^50" if x.isfinite().all() else "NaN or infinity (non-finite values)"
        raise BadInput(f"{what} holds {found}")


def check_form(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> None:
    if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
        found = "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise BadInput(f"{name} is {found}, but must be {dtype} {list(shape)}")


def check_ids(ids: Tensor, rows: int) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise BadInput(f"token ids must be int64 or int32, not {ids.dtype}")
    for token in ids.flatten().tolist():
        if not 0 <= token < rows:
            raise BadInput(f"token id {token} is outside the vocabulary of {rows}")


def _check_size(rows: int, columns: int) -> None:
    if not rows or not 0 < columns <= arithmetic.MAX_WIDTH:
        raise BadInput(f"a matrix is {rows}×{columns}; it needs a row, and 1 to {arithmetic.MAX_WIDTH} columns")


class Narrow(NamedTuple):
    """Some rows at a byte a weight. An integer is `(level · multiplier · gain + 2^14) >> 15`, plus its offset."""

    codes: Tensor  # int8 [rows, columns]; each is its own level, unless they are listed
    group: int  # columns, which divide a word
    multipliers: Tensor  # [rows, padded columns / group]
    gain: int
    offsets: Tensor | None = None  # like the multipliers
    levels: Tensor | None = None  # [256], by the code's byte


@dataclass(frozen=True, eq=False)
class Packed(ABC):
    """A matrix. Each subclass is a format, and has `scales` [rows] and `values`."""

    columns: int
    tensors: Mapping[str, Tensor]  # the stored ones, and any that `check` or `to` derives from them

    TAG: ClassVar[int]  # `Format` in csrc/kernels.h
    BITS: ClassVar[int]
    STORED: ClassVar[tuple[str, ...]]  # a checkpoint's matrix is known by these names, so no two formats share them
    OPERANDS: ClassVar[tuple[str, ...]] = ()  # what the native kernels read besides the scales and values
    SPARSE: ClassVar[bool] = False  # if so, `values` is flat, and `row_counts` cuts it
    BY_COLUMN: ClassVar[tuple[str, ...]] = ()  # tensors that all rows share; the others have a row for a row
    STREAMED: ClassVar[tuple[str, ...]] = ("values",)  # what the kernels read a vector at a time: see `with_slack`
    VERSION: ClassVar[int] = 1  # the first checkpoint format that has it

    @classmethod
    @abstractmethod
    def encode(cls, weight: Tensor) -> Tensors:
        """The stored tensors of some float32 rows."""

    @abstractmethod
    def check(self) -> Self:
        """Raises `BadInput` unless the stored tensors agree and no sum can overflow. Adds the derived ones."""

    @abstractmethod
    def integers(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Some rows as dense int16. A sparse matrix takes only a slice."""

    def narrow(self, rows: slice) -> Narrow | None:
        """For a format of the 16-bit rule whose weights fit a byte, so that an export can store them so."""
        return None

    @classmethod
    def row_counts(cls, tensors: Tensors) -> Tensor:
        """How many values each row of a sparse matrix stores, from the same rows of its other tensors."""
        raise NotImplementedError

    @classmethod
    def quantise(cls, weight: Tensor) -> Self:
        _check_size(*weight.shape)
        check_finite(weight, "the weight")
        chunks = (weight[rows].detach().to("cpu", torch.float32).contiguous() for rows in row_chunks(*weight.shape))
        parts = [cls.encode(chunk) for chunk in chunks]
        return cls.joined(weight.shape[1], parts)

    @classmethod
    def joined(cls, columns: int, parts: list[Tensors]) -> Self:
        """From the stored tensors of one run of rows after another."""
        by_row = {name: torch.cat([part[name] for part in parts]) for name in cls.STORED if name not in cls.BY_COLUMN}
        return cls.checked(columns, parts[0] | by_row)

    @classmethod
    def checked(cls, columns: int, stored: Tensors) -> Self:
        scales = stored["scales"]
        _check_size(scales.numel(), columns)
        check_form("scales", scales, torch.float32, scales.numel())
        check_finite(scales, "scales")
        return cls(columns, stored | {name: with_slack(stored[name], columns) for name in cls.STREAMED}).check()

    @property
    def scales(self) -> Tensor:
        return self.tensors["scales"]

    @property
    def values(self) -> Tensor:
        return self.tensors["values"]

    @property
    def rows(self) -> int:
        return self.scales.shape[0]

    @property
    def bits(self) -> int:
        return self.BITS

    @property
    def stored(self) -> int:
        """How many weights it stores: the non-zeros, if it is sparse."""
        return self.values.numel()

    @property
    def order(self) -> Tensor | None:
        """The input's column that each column of `integers` meets, if they are not in the same order."""
        return None

    @property
    def sizes(self) -> tuple[int, ...]:
        """What the native kernels are told beside its tensors."""
        return self.rows, self.columns, self.TAG, self.bits

    def quantise_input(self, x: Tensor) -> arithmetic.Quantised:
        """With `integers`, the rule of its product."""
        return arithmetic.quantise(x if self.order is None else x[..., self.order])

    def floats(self, rows: slice | Tensor = slice(None)) -> Tensor:
        floats = self.integers(rows).float() * self.scales[rows].unsqueeze(-1)
        return floats if self.order is None else floats[..., self.order.argsort()]

    def holding(self, **tensors: Tensor) -> Self:
        return replace(self, tensors={**self.tensors, **tensors})

    def stored_on(self, device: torch.device | str) -> Self:
        """As `integers` needs it there."""
        return replace(self, tensors={name: x.to(device) for name, x in self.tensors.items()})

    def to(self, device: torch.device | str) -> Self:
        """As that device's kernels want it."""
        return self.stored_on(device)
