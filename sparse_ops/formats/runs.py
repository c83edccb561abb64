"""A sparse matrix as the GPU reads it: runs of 16 values, each with a first column and 4-bit steps.

A bitmask costs a GPU more instructions than it has time for, at one token. Many tokens go through a dense copy,
which is quickest made from a mask, so both indices are kept over one array of values.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

RUN = 16
LONGEST_STEP = 15  # so a run meets at most two blocks, and its sum fits int32


def _bridged(kept: Tensor) -> Tensor:
    """`kept`, and a zero's place wherever the step to the next value would be too long."""
    columns = torch.arange(kept.shape[1], device=kept.device, dtype=torch.int32)
    previous = torch.where(kept, columns, -1).cummax(1).values
    return (previous >= 0) & (columns <= previous[:, -1:]) & ((columns - previous) % LONGEST_STEP == 0)


def _pack(fields: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
    """The last axis into one integer, lowest field first."""
    shifts = torch.arange(fields.shape[-1], device=fields.device, dtype=dtype) * bits
    return (fields.to(dtype) << shifts).sum(-1, dtype=dtype)


def _chunk(integers: Tensor) -> tuple[Tensor, ...]:
    slots = _bridged(integers != 0)
    counts = slots.sum(1)
    runs = -(-counts // RUN)
    row, column = slots.nonzero().unbind(1)
    spare = runs * RUN - counts
    places = torch.arange(len(row), device=row.device) + (spare.cumsum(0) - spare)[row]
    values = integers.new_zeros(int(runs.sum()) * RUN).index_put_((places,), integers[row, column])
    columns = column.new_zeros(len(values)).index_put_((places,), column).view(-1, RUN).cummax(1).values
    starts = columns[:, :1] // RUN
    steps = _pack(columns.diff(dim=1, prepend=starts * RUN), 4, torch.int64)
    mask = _pack(pad(slots, (0, -slots.shape[1] % 16)).unflatten(1, (-1, 16)), 1, torch.int32).short()
    return values, steps, starts[:, 0].short(), mask, runs


class Runs(NamedTuple):
    values: Tensor  # int16 [runs × 16 + 1]: each row, padded with zeros to whole runs; the last is only read past
    steps: Tensor  # int64 [runs]: a value's column is 16 × start plus the 4-bit steps up to and including its own
    starts: Tensor  # int16 [runs]
    mask: Tensor  # int16 [rows, columns / 16]: the values' places, bridging zeros included
    offsets: Tensor  # int32 [rows + 1]: each row's first run

    @classmethod
    def of(cls, chunks: Iterable[Tensor]) -> Self:
        """From dense int16 rows, a few at a time."""
        values, steps, starts, mask, runs = map(torch.cat, zip(*map(_chunk, chunks), strict=True))
        offsets = pad(runs.cumsum(0), (1, 0))
        made = cls(pad(values, (0, 1)), steps, starts, mask, offsets.int())
        if values.is_cuda:  # kernels read these before they wait for the kernel ahead of them
            torch.cuda.current_stream(values.device).synchronize()
        return made
