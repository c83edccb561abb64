"""Branches, loops, and the sequences that exporters use with them. A subgraph arrives as a function."""

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....sparse_ops import BadInput
from .table import OPERATORS, ints, operator

Body = partial[tuple[Any, ...]]  # of a Graph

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


def _nothing_gathered(body: Body, carried: tuple[Any, ...], device: torch.device | None) -> list[Tensor]:
    """Of the types and shapes that the body declares. Where it leaves them open, one turn is tried, to see."""
    declared = body.func.declared[1 + len(carried) :]  # type: ignore[attr-defined]
    if any(dtype is None or shape is None or 0 in shape for dtype, shape in declared):
        try:
            results = body(torch.tensor(0, device=device), torch.tensor(True, device=device), *carried)
            return [y.new_zeros(0, *y.shape) for y in results[1 + len(carried) :]]
        except BadInput as error:
            if any(x.dtype is None for x in declared):
                raise BadInput("it has no turns, and its body does not declare the types of its outputs") from error
    return [torch.zeros(0, *(shape or ()), dtype=dtype, device=device) for dtype, shape in declared]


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
        return *carried, *_nothing_gathered(body, carried, device)
    return *carried, *(torch.stack(parts) for parts in zip(*gathered, strict=True))
