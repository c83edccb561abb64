"""Turns a base model into exact modules, one at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from ..sparse_ops import BadInput, DenseLinear, DoubleSparseLegacy, SparsifiedLinear, arithmetic, formats, seeded
from ..sparse_ops.errors import about
from ..sparse_ops.formats import Packed
from ..sparse_ops.formats.codes import Codes
from ..sparse_ops.formats.packed import padded, row_chunks
from ..sparse_ops.model.architecture import EMBEDDING
from ..sparse_ops.model.experts import stacked_factors
from ..sparse_ops.model.matrix import Matrix
from ..sparse_ops.model.modules import Embedding, Linear, RMSNorm, exact_vector
from ..sparse_ops.model.settings import Settings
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
    for expert, some in product(range(layer.experts), row_chunks(each := layer.m // layer.experts, layer.n)):
        rows = slice(expert * each + some.start, expert * each + some.stop)
        ours, theirs = outer.packed.floats(rows), weight[rows].float()
        theirs = theirs if probes is None else theirs @ probes
        wrong += float(torch.dist(ours if right is None else ours @ right.chunk(layer.experts)[expert], theirs)) ** 2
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


def _is_smaller_sparse(kept: Tensor | int, m: int, n: int, sparse_bits: float, dense_bits: float) -> bool:
    return m * n <= arithmetic.MAX_FACTOR and int(kept) * sparse_bits + m * padded(n) < m * n * dense_bits


def _from_codes(given: Codes, may_be_sparse: bool) -> Packed | None:
    """The smallest form that loses nothing, or None if that is to be made of its floats."""
    (m, n), kept = given.codes.shape, given.count_nonzero() if may_be_sparse else None
    if kept is not None and given.group >= n and _is_smaller_sparse(kept, m, n, 8, given.bits - 0.5):
        return (formats.Sparse8 if given.levels is None else formats.SparseFp8).of(given)
    if kept is not None and _is_smaller_sparse(kept, m, n, 16, given.bits):
        return formats.Sparse16.quantise(given.floats())
    return formats.Grouped.of(given)


def _matrix(base: BaseModel, given: Tensor | Codes | Packed, bits: int, may_be_sparse: bool) -> Matrix:
    if isinstance(given, Packed):
        return Matrix(given if given.bits <= bits else formats.quantise(given.floats(), given.SPARSE, bits))
    if isinstance(given, Codes):
        if (packed := _from_codes(given, may_be_sparse)) is not None:
            return Matrix(packed)
        base.note(f"widened, since a group must have a multiple of 16 columns: layers with groups of {given.group}")
        given = given.floats()
    # The source's own zeros count. Those that rounding makes do not, so a dense model stays dense.
    sparse = may_be_sparse and _is_smaller_sparse(given.count_nonzero(), *given.shape, bits, bits)  # type: ignore[call-arg]
    return Matrix(formats.quantise(given, sparse, bits))


def _exact(base: BaseModel, given: Layer, bias: Tensor | None, bits: int, may_be_sparse: bool) -> Linear:
    match given:
        case DoubleSparseLegacy():
            return SparsifiedLinear.from_legacy(given, "cpu", bias, bits)
        case list():
            return stacked_factors(given, bias, bits)
        case SparsifiedLinear():
            a, b = (_matrix(base, x.packed, bits, True) for x in (given.a, given.b))
            return SparsifiedLinear(a, b, bias, given.experts)
    return DenseLinear(_matrix(base, given, bits, may_be_sparse), bias)


def convert_layers(
    base: BaseModel, bits: int = 16, progress: Progress | None = None, like: Mapping[str, Packed] | None = None
) -> Iterator[tuple[str, nn.Module]]:
    """Every module that holds tensors, by name. Integers of at most `bits` stay as they are, and routers keep 16.

    A layer that is in `like` gets that matrix's width, and is sparse only if that is.
    """
    if bits not in (8, 16):
        raise BadInput(f"bits must be 8 or 16, not {bits}")
    model = base.architecture
    shapes = model.layers()
    # Those that are not plain floats come first, so that a bad file is found at once.
    for name in sorted(shapes, key=lambda name: name not in base.layers):
        (m, n, biased), other = shapes[name], (like or {}).get(name)
        with about(short_name(name)):
            given, bias = base.layer(name, m, n), base.weight(f"{name}.bias", m) if biased else None
            may_be_sparse = name != EMBEDDING and (other is None or other.SPARSE)
            width = 16 if name in model.routers else bits if other is None else max(8, other.bits)
            layer = _exact(base, given, bias, width, may_be_sparse)
            if name in base.layers or progress:
                original = None if isinstance(given, Tensor | Codes) else base.original(name, m, n)
                report = _report(name, layer, given if isinstance(given, Tensor) else original)
        del given
        if progress:
            progress(report, len(shapes))
        yield name, Embedding(layer.matrices()[0]) if name == EMBEDDING else layer

    for name, width in model.norms().items():
        with about(short_name(name)):
            norm = RMSNorm(base.weight(f"{name}.weight", width).float() + model.norm_offset, model.norm_eps)
        yield name, norm
    for name in model.sink_names():
        yield name.removesuffix(".sinks"), Settings(sinks=exact_vector(base.weight(name, model.heads), name))
    yield from model.settings().items()
