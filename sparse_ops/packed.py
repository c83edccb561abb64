"""An integer matrix in the one layout that checkpoints store and kernels read."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from . import arithmetic
from .errors import BadInput
from .gpu.runs import Runs

WORD = 64  # rows of masks and multipliers are padded to this many columns
GROUP = 16  # columns that share a multiplier
NARROW_BLOCK_NORM = 30700.0  # steps of up to 245 can add 1,960 to a block's norm
TRIES = 4  # multipliers tried for each group
CHUNK = 2**20  # elements handled at once, so that temporaries stay small
GPU_CHUNK = 2**24


def padded(columns: int) -> int:
    return -(-columns // WORD) * WORD


def row_chunks(rows: int, columns: int, on_gpu: bool = False) -> Iterator[slice]:
    step = max(1, (GPU_CHUNK if on_gpu else CHUNK) // columns)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def slack(columns: int) -> tuple[int, int]:
    """How many elements before the first value and after the last a kernel's whole-vector loads may touch."""
    return WORD, padded(columns) + WORD


def with_slack(values: Tensor, columns: int) -> Tensor:
    """`values`, moved if need be to storage that has `slack` to spare."""
    (before, after), first, count = slack(columns), int(values.storage_offset()), values.numel()
    room = values.untyped_storage().nbytes() // values.element_size() - first - count
    if values.is_contiguous() and first >= before and room >= after:
        return values
    return pad(values.flatten(), (before, after))[before : before + count].view(values.shape)


def row_offsets(mask: Tensor) -> Tensor:
    counts = np.bitwise_count(mask.cpu().contiguous().numpy().view(np.uint64)).sum(1, dtype=np.int64)
    return pad(torch.from_numpy(counts).cumsum(0), (1, 0)).to(mask.device)


def check_finite(x: Tensor, what: str) -> None:
    if x.numel() and not all(
        abs(float(end)) <= arithmetic.MAX_VALUE for end in (x.T if x.ndim == 2 and x.T.is_contiguous() else x).aminmax()
    ):
        found = "a magnitude above 2^50" if x.isfinite().all() else "NaN or infinity (non-finite values)"
        raise BadInput(f"{what} holds {found}")


def check_form(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> None:
    if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
        found = "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
        raise BadInput(f"{name} is {found}, but must be {dtype} {list(shape)}")


def _check_size(rows: int, columns: int) -> None:
    if not rows or not 0 < columns <= arithmetic.MAX_WIDTH:
        raise BadInput(f"a matrix is {rows}×{columns}; it needs a row, and 1 to {arithmetic.MAX_WIDTH} columns")


def _narrow(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """int8 values, uint8 multipliers and row scales."""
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
    values = (groups / multipliers).round().flatten(1)[:, :columns]
    return values.to(torch.int8), multipliers.squeeze(2).to(torch.uint8), scale


class Packed(NamedTuple):
    """Row i is `scales[i]` times integers whose every block has a norm below 2^15."""

    columns: int
    values: Tensor  # int16 or int8: [rows, columns] if dense, else the non-zeros in row order
    scales: Tensor  # float32 [rows]
    mask: Tensor | None = None  # uint8 [rows, padded columns / 8], lowest bit first
    row_offsets: Tensor | None = None  # int64 [rows + 1], derived from the mask
    multipliers: Tensor | None = None  # uint8 [rows, padded columns / GROUP], with int8 values
    runs: Runs | None = None  # of a sparse matrix on a GPU, derived; the stored tensors then stay on the host

    @classmethod
    def quantise(cls, weight: Tensor, sparse: bool, bits: int = 16) -> Self:
        if bits not in (8, 16):
            raise BadInput(f"bits must be 8 or 16, not {bits}")
        rows, columns = weight.shape
        _check_size(rows, columns)
        check_finite(weight, "the weight")
        values, scales, masks, multipliers = [], [], [], []
        for chunk in row_chunks(rows, columns):
            part = weight[chunk].detach().to("cpu", torch.float32).contiguous()
            if bits == 8:
                integers, steps, scale = _narrow(part)
                multipliers.append(steps)
            else:
                integers, scale = arithmetic.quantise(part)
            if sparse:
                kept = pad(integers != 0, (0, padded(columns) - columns))
                masks.append(torch.from_numpy(np.packbits(kept.numpy(), axis=1, bitorder="little")))
                integers = integers[kept[:, :columns]]
            values.append(integers)
            scales.append(scale[:, 0])
        mask = torch.cat(masks).contiguous() if sparse else None
        return cls.checked(
            columns, torch.cat(values), torch.cat(scales), mask, torch.cat(multipliers) if multipliers else None
        )

    @classmethod
    def checked(
        cls, columns: int, values: Tensor, scales: Tensor, mask: Tensor | None = None, multipliers: Tensor | None = None
    ) -> Self:
        """From stored tensors, which must agree with each other and keep the bound on a block's norm."""
        rows, width, offsets = scales.numel(), padded(columns), None
        _check_size(rows, columns)
        check_form("scales", scales, torch.float32, rows)
        check_finite(scales, "scales")
        if mask is not None:
            check_form("mask", mask, torch.uint8, rows, width // 8)
            if rows * columns > arithmetic.MAX_FACTOR:
                raise BadInput(f"a sparse matrix is {rows}×{columns}; it may have at most 2^30 entries")
            if np.unpackbits(mask[:, -8:].cpu().numpy(), axis=1, bitorder="little")[:, WORD - width + columns :].any():
                raise BadInput(f"the mask has bits beyond its {columns} columns")
            offsets = row_offsets(mask)
        if multipliers is not None:
            check_form("multipliers", multipliers, torch.uint8, rows, width // GROUP)
        shape = (rows, columns) if offsets is None else (int(offsets[-1]),)
        check_form("values", values, torch.int16 if multipliers is None else torch.int8, *shape)
        matrix = cls(columns, with_slack(values, columns), scales, mask, offsets, multipliers)
        if any(matrix._block_squares(chunk).max(initial=0) >= 2**30 for chunk in row_chunks(rows, columns)):
            raise BadInput("a block of its weights has a norm of 2^15 or more, so the kernels' sums could overflow")
        return matrix

    def _block_squares(self, rows: slice) -> np.ndarray:
        """The squared norms of these rows' blocks, leaving out empty ones. Nothing is expanded."""
        unit = WORD if self.multipliers is None else GROUP  # columns whose values are counted together
        if self.mask is None or self.row_offsets is None:
            values = self.values[rows].flatten()
            in_a_row = (self.columns - np.arange(0, padded(self.columns), unit)).clip(0, unit)
            counts = np.tile(in_a_row, (rows.stop - rows.start, 1))
        else:
            values = self.values[int(self.row_offsets[rows.start]) : int(self.row_offsets[rows.stop])]
            counts = np.bitwise_count(self.mask[rows].cpu().contiguous().numpy().view(f"u{unit // 8}"))
        integers = values.cpu().numpy()
        if self.multipliers is not None:
            integers = integers * self.multipliers[rows].cpu().numpy().ravel().repeat(counts.ravel())
        firsts = np.arange(0, counts.shape[1], arithmetic.BLOCK // unit)
        sizes = np.add.reduceat(counts, firsts, axis=1, dtype=np.int64).ravel()
        return np.add.reduceat(np.square(integers, dtype=np.int64), (sizes.cumsum() - sizes)[sizes > 0])

    @property
    def rows(self) -> int:
        return self.scales.shape[0]

    def stored_on(self, device: torch.device | str) -> Self:
        """Every stored tensor on `device`, without `runs`."""
        return type(self)(self.columns, *(x if x is None else x.to(device) for x in self[1:-1]))  # type: ignore

    def runs_on(self, device: torch.device | str) -> Runs:
        there = self.stored_on(device)
        return Runs.of(map(there.integers, row_chunks(self.rows, self.columns, there.values.is_cuda)))

    def to(self, device: torch.device | str) -> Self:
        """As that device's kernels want it."""
        if self.mask is None or torch.device(device).type != "cuda":
            return self.stored_on(device)
        return self.stored_on("cpu")._replace(scales=self.scales.to(device), runs=self.runs_on(device))

    def integers(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """Some rows as dense int16. A sparse matrix takes only a slice."""
        if self.mask is None or self.row_offsets is None:
            dense = self.values[rows]
        else:
            assert isinstance(rows, slice)
            first, last, _ = rows.indices(self.rows)
            bits = self.mask.new_tensor([1 << bit for bit in range(8)])
            kept = (self.mask[rows].unsqueeze(2) & bits).flatten(1)[:, : self.columns] != 0
            values = self.values[int(self.row_offsets[first]) : int(self.row_offsets[last])]
            dense = values.new_zeros(kept.shape).masked_scatter_(kept, values)
        if self.multipliers is None:
            return dense
        return dense.to(torch.int16) * self.multipliers[rows].repeat_interleave(GROUP, -1)[..., : self.columns]
