"""What a checkpoint comes to: its size, its layers, how close it is to its base model, and its hash."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..sparse_ops.model.architecture import HEAD, Architecture
from .building import LayerReport


@dataclass(frozen=True)
class Summary:
    layers: Sequence[LayerReport]
    bytes: int  # of the weight files, or of the tensors where there are none
    parameters: int
    model_hash: str
    quality: Mapping[str, float] | None = None  # the fields of an `Agreement`, on held-out calibration text
    notes: Sequence[str] = ()  # what was widened, and which of the source's settings are not applied

    @property
    def bits(self) -> float:
        return 8 * self.bytes / self.parameters


def count_parameters(model: Architecture) -> int:
    shapes = model.tensor_shapes()
    return sum(math.prod(shape) for name, shape in shapes.items() if name != f"{HEAD}.weight" or not model.tied)
