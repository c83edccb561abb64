"""Turns a base model into exact modules, one at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..sparse_ops import BadInput, DenseLinear, DoubleSparseLegacy, SparsifiedLinear, seeded
from ..sparse_ops.errors import about
from ..sparse_ops.formats import Packed
from ..sparse_ops.formats.packed import row_chunks
from ..sparse_ops.model.architecture import EMBEDDING, ROTARY
from ..sparse_ops.model.matrix import Matrix
from ..sparse_ops.model.modules import Embedding, Linear, RMSNorm
from .sources.base import BaseModel, Layer
from .sources.factor_files import short_name

PROBES = 256


@dataclass(frozen=True)
class LayerReport:
    name: str
    m: int
    n: int
    k: int | None  # None for a dense layer
    density: float
    bytes: int
    error: float | None  # ‖W − converted‖ / ‖W‖, where it is known
    bits: int | None = None  # of a stored value or code


Progress = Callable[[LayerReport, int], None]  # a finished layer, and how many there are in all


def _error(layer: Linear, weight: Tensor) -> float:
    """A wide sparse layer's is estimated from random ±1 inputs, whose squared errors average to the true one."""
    *inner, outer = layer.matrices()
    right, probes = inner[0].to_dense() if inner else None, None
    if right is not None and layer.n > 8 * PROBES:
        probes = (seeded.integers((layer.n, PROBES), 2, "probes") * 2 - 1) / math.sqrt(PROBES)
        right = right @ probes
    wrong = whole = 0.0
    for rows in row_chunks(*weight.shape):
        ours, theirs = outer.packed.floats(rows), weight[rows].float()
        theirs = theirs if probes is None else theirs @ probes
        wrong += float(torch.dist(ours if right is None else ours @ right, theirs)) ** 2
        whole += float(theirs.norm()) ** 2
    return math.sqrt(wrong / whole) if whole else math.inf if wrong else 0.0


def _report(name: str, layer: Linear, weight: Tensor | None) -> LayerReport:
    k, error = getattr(layer, "k", None), None if weight is None else _error(layer, weight)
    if k is not None and error is not None and not error < 1 - 1e-6:
        raise BadInput(
            f"a·b is no closer to the base weight than zero is (relative error {error:.2f}). "
            "Are these factors from another model or layer, or are a and b swapped?"
        )
    size = sum(tensor.nbytes for tensor in layer.buffers())
    return LayerReport(name, layer.m, layer.n, k, layer.density, size, error, layer.matrices()[0].bits)


def _exact(given: Layer, bias: Tensor | None, bits: int) -> Linear:
    match given:
        case DoubleSparseLegacy():
            return SparsifiedLinear.from_legacy(given, "cpu", bias, bits)
        case Packed():
            return DenseLinear(Matrix(given), bias)
    return DenseLinear.from_weight(given, bias, bits)


def convert_layers(
    base: BaseModel, bits: int | Mapping[str, int] = 16, progress: Progress | None = None
) -> Iterator[tuple[str, nn.Module]]:
    """Every module that holds tensors, by name. `bits` may be given for each layer; integers stay as they are."""
    model = base.architecture
    shapes = model.layers()
    # Those that are not plain floats come first, so that a bad file is found at once.
    for name in sorted(shapes, key=lambda name: name not in base.layers):
        m, n, biased = shapes[name]
        with about(short_name(name)):
            given, bias = base.layer(name, m, n), base.weight(f"{name}.bias", m) if biased else None
            layer = _exact(given, bias, bits if isinstance(bits, int) else bits.get(name, 16))
            if name in base.layers or progress:
                report = _report(name, layer, given if isinstance(given, Tensor) else base.original(name, m, n))
        if progress:
            progress(report, len(shapes))
        yield name, Embedding(layer.matrices()[0]) if name == EMBEDDING else layer

    for name, width in model.norms().items():
        with about(short_name(name)):
            norm = RMSNorm(base.weight(f"{name}.weight", width), model.norm_eps)
        yield name, norm
    yield ROTARY, model.rotary()
