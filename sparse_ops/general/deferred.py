"""Elementwise operations on large tensors that are put off, so that a chain of them reads and writes memory once.

Each step is still rounded to float32, so the bits are those of the same operations one at a time.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from . import formulas, kernels
from .formulas import Term

LEAST = 2**15  # elements; fewer take less time than it does to record them
MOST_STEPS = 32

# Whoever sets it needs no gradient, and passes the result to `computed`.
allowed: ContextVar[bool] = ContextVar("samebits_deferring", default=False)

Step = Callable[..., Term]  # on float32 terms


class Deferred:
    """It stands for a float32 tensor, or a boolean one that a comparison gives, and becomes it when that is needed."""

    requires_grad = False

    def __init__(self, step: Step, operands: list[Any], shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.step, self.operands, self.shape, self.dtype = step, operands, torch.Size(shape), dtype
        self.ndim = len(shape)
        self.result: Tensor | None = None
        self.steps: int = 1 + sum(x.steps for x in operands if type(x) is Deferred)

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def float(self) -> Any:
        return self if self.dtype == torch.float32 else computed(self).float()

    def new_full(self, shape: tuple[int, ...], value: Any) -> Tensor:
        return torch.full(shape, value, dtype=self.dtype, device="cpu")

    def __getattr__(self, name: str) -> Any:
        return getattr(computed(self), name)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*map(computed, args), **kwargs or {})


@lru_cache(maxsize=1024)
def _program(steps: tuple[tuple[Step, tuple[int, ...]] | None, ...]) -> formulas.Bytecode:
    """Each is a tensor, or a step and the places of its operands."""
    terms: list[Term] = []
    for step in steps:
        terms.append(Term(single=True) if step is None else step[0](*(terms[i] for i in step[1])))
    tensors = [term for term, step in zip(terms, steps, strict=True) if step is None]
    return formulas.bytecode(tensors, len(tensors), terms[-1:])


def _note(x: Any, places: dict[int, int], steps: list[Any], tensors: list[Tensor]) -> int:
    if id(x) not in places:
        if type(x) is Deferred and x.result is None:
            steps.append((x.step, tuple(_note(operand, places, steps, tensors) for operand in x.operands)))
        else:
            steps.append(None)
            tensors.append(computed(x).float())
        places[id(x)] = len(steps) - 1
    return places[id(x)]


def computed(x: Any) -> Any:
    if type(x) is not Deferred:
        return x
    if x.result is None:
        steps: list[Any] = []
        _note(x, {}, steps, tensors := list[Tensor]())
        x.result, x.operands = kernels.run_program(_program(tuple(steps)), tensors)[0].to(x.dtype), []
    return x.result


def defer(step: Step, *operands: Any, condition: Any = None, dtype: torch.dtype = torch.float32) -> Any:
    """None if the caller must compute it now. A boolean `condition` is the step's first argument."""
    if not allowed.get() or max([x.numel() for x in operands]) < LEAST:
        return None
    if any(x.dtype != torch.float32 for x in operands):
        return None
    operands = operands if condition is None else (condition, *operands)
    size = math.prod(shape := kernels.broadcast_shapes(*[x.shape for x in operands]))
    joins = (type(x) is Deferred and x.numel() == size and x.steps < MOST_STEPS for x in operands)
    return Deferred(step, [x if j else computed(x) for x, j in zip(operands, joins, strict=True)], shape, dtype)
