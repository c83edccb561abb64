"""Turns a base model and its factors into exact modules, one at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..sparse_ops import BadInput, DenseLinear, SparsifiedLinear, seeded
from ..sparse_ops.errors import about
from ..sparse_ops.modules import Embedding, Linear, RMSNorm
from ..sparse_ops.packed import row_chunks
from .base import BaseModel
from .config import has_bias, linear_shapes, norm_widths, rotary
from .legacy import Source, read_factors, short_name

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
        ours, theirs = outer.packed.integers(rows).float() * outer.scales[rows, None], weight[rows].float()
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
    return LayerReport(name, layer.m, layer.n, k, layer.density, size, error)


def convert_layers(
    base: BaseModel, factors: dict[str, Source], bits: int = 16, progress: Progress | None = None
) -> Iterator[tuple[str, nn.Module]]:
    """Every module that holds tensors, by name. A tied `lm_head` has none of its own."""
    config, table = base.config, (base.config.vocab_size, base.config.hidden_size)
    shapes = linear_shapes(config) | {"model.embed_tokens": table}
    shapes |= {} if config.tie_word_embeddings else {"lm_head": table}
    # The factors come first, so that a bad file is found at once.
    for name in sorted(shapes, key=lambda name: name not in factors):
        m, n = shapes[name]
        with about(short_name(name)):
            weight = None if name in factors and base.is_compressed(name) else base.weight(f"{name}.weight", m, n)
            bias = base.weight(f"{name}.bias", m) if has_bias(config, name) else None
            layer: Linear
            if weight is None or name in factors:
                layer = SparsifiedLinear.from_legacy(read_factors(factors[name], m, n), "cpu", bias, bits)
            else:
                layer = DenseLinear.from_weight(weight, bias, bits)
            if name in factors or progress:
                report = _report(name, layer, weight)
        if progress:
            progress(report, len(shapes))
        yield name, Embedding(layer.matrices()[0]) if name == "model.embed_tokens" else layer

    for name, width in norm_widths(config).items():
        with about(short_name(name)):
            norm = RMSNorm(base.weight(f"{name}.weight", width), config.rms_norm_eps)
        yield name, norm
    yield "model.rotary_emb", rotary(config)
