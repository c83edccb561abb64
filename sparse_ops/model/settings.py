"""Modules whose settings change the logits. Each setting is a tensor, so that it is part of the model's hash."""

import torch
from torch import Tensor

from .. import arithmetic
from ..backends import ops
from ..batch import Value
from ..errors import BadInput
from ..formats.packed import check_finite, check_form
from .exact import Checked, Tensors


def constant(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


class Settings(Checked):
    """A setting that is None has no tensor. Whole numbers decide shapes, and so cannot be changed."""

    def __init__(self, **settings: Tensor | int | None) -> None:
        super().__init__()
        self.numbers = {name: x for name, x in settings.items() if isinstance(x, int)}
        self._lengths = {name: len(x) if isinstance(x, Tensor) else None for name, x in settings.items()}
        for name, x in settings.items():
            self.register_buffer(name, torch.tensor([x]) if isinstance(x, int) else x)

    def check_tensors(self, tensors: Tensors) -> None:
        for name, length in self._lengths.items():
            x = tensors.get(name)
            if length is None:
                if (None if x is None else x.tolist()) != ([self.numbers[name]] if name in self.numbers else None):
                    raise BadInput(f"{name} cannot be changed; change the base model's config, and convert it again")
                continue
            check_form(name, x, torch.float32, length)
            check_finite(tensors[name], name)
            if name in ("cap", "limit") and not float(tensors[name]) >= arithmetic.PEAK_FLOOR:
                raise BadInput(f"{name} is {float(tensors[name])}; it must be positive")


class Scale(Settings):
    factor: Tensor

    def __init__(self, factor: float) -> None:
        super().__init__(factor=constant(factor))

    def forward(self, x: Value) -> Value:
        self.check_edits()
        return ops(x).scale(x, self.factor)


class Cap(Settings):
    limit: Tensor

    def __init__(self, limit: float) -> None:
        super().__init__(limit=constant(limit))

    def forward(self, x: Value) -> Value:
        self.check_edits()
        return ops(x).cap(x, self.limit)


class Gated(Settings):
    """`curve` holds an `arithmetic.Curve`, unless the gate is SiLU."""

    curve: Tensor | None

    def __init__(self, curve: Tensor | None) -> None:
        super().__init__(curve=curve)

    def gated(self, x: Value, up: Value) -> Value:
        self.check_edits()
        return ops(x).gate(x, up, self.curve)
