"""Several sequences in one row of a batch, told apart by positions that start again."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.library import custom_op

from ...sparse_ops.backend import ops


def sequence_starts(positions: Tensor) -> Tensor:
    """True at each sequence's first token. As in transformers, any step but +1 starts one."""
    return positions.diff(prepend=positions[:, :1]) != 1


def sequence_bounds(starts: Tensor) -> list[int]:
    """In the flattened batch: each sequence's first token, and then the end."""
    return [*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()]


@custom_op("samebits::attend_packed", mutates_args=())  # torch.compile cannot trace lengths that are data
def _attend(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, head_dim: int) -> Tensor:
    parts = []
    for first, last in pairwise(sequence_bounds(starts)):
        queries, keys, values = (x.flatten(0, 1)[None, first:last] for x in (q, k, v))
        parts.append(ops(q).attend(queries, keys, values, starts.new_ones(1, last - first), head_dim))
    return torch.cat(parts, 1).view(q.shape)


_attend.register_fake(lambda q, *_: q.new_empty(q.shape))


@dataclass(frozen=True)
class PackedAttention:
    """In the place of a cache: each sequence attends to itself alone, and nothing is kept."""

    starts: Tensor
    head_dim: int

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        return _attend(q, k, v, self.starts, self.head_dim)
