"""Branches, loops, and the sequences that exporters use with them. A subgraph arrives as a function."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....sparse_ops import BadInput
from .table import OPERATORS, ints, operator

Body = Callable[..., tuple[Any, ...]]

OPERATORS.update(
    If=lambda condition, *, then_branch, else_branch: (then_branch if condition else else_branch)(),
    SequenceEmpty=lambda *, dtype=1: [],
    SequenceConstruct=lambda *xs: list(xs),
    SequenceAt=lambda xs, position: xs[int(position)],
    SequenceLength=lambda xs, *, device=None: torch.tensor(len(xs), device=device),
    ConcatFromSequence=lambda xs, *, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(xs, axis),
)


@operator("SequenceInsert")
def insert(xs: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    place = len(xs) if position is None else int(position)
    return [*xs[:place], x, *xs[place:]]


@operator("SplitToSequence")
def split_to_sequence(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(ints(split) if split.ndim else int(split), axis))


@operator("Loop")
def loop(
    limit: Tensor | None = None,
    going: Tensor | None = None,
    *carried: Any,
    body: Body,
    outputs: int = 1,
    device: torch.device | None = None,
) -> tuple[Any, ...]:
    if limit is None and going is None:
        raise BadInput("it has neither a trip count nor a condition, so it would never end")
    heeded, going = going is not None, torch.tensor(True, device=device) if going is None else going
    gathered = []
    for turn in itertools.count() if limit is None else range(int(limit)):
        if heeded and not going:
            break
        going, *results = body(torch.tensor(turn, device=device), going, *carried)
        gathered.append(results[len(carried) :])
        carried = tuple(results[: len(carried)])
    if not gathered:
        return *carried, *[torch.zeros(0, device=device)] * (outputs - len(carried))
    return *carried, *(torch.stack(parts) for parts in zip(*gathered, strict=True))
