"""The back ends that are plain enough to trust: dense `torch.matmul`, and SciPy's integer CSR product."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .. import arithmetic, routing
from ..arithmetic import PLAIN, Quantised, Scoring
from ..batch import Batch
from ..formats.packed import Packed, row_chunks

QUERY_CHUNK = 128  # keeps attention's memory linear in the context

Sums = Callable[[Tensor, Tensor], Tensor]  # of int16 [tokens, n] and int16 [n, rows]


def _heads(x: Tensor, head_dim: int) -> Quantised:
    """[tokens, heads * dim] to [heads, tokens, dim]."""
    return arithmetic.quantise(x.unflatten(-1, (-1, head_dim)).transpose(0, 1))


def _attend(q: Tensor, k: Quantised, v: Quantised, real: Tensor, scoring: Scoring) -> Tensor:
    """For one sequence, whose last tokens are q."""
    kv_heads, keys, head_dim = k.integers.shape
    sinks = None if scoring.sinks is None else scoring.sinks.detach().view(kv_heads, -1, 1, 1)
    parts, end = [], keys - len(q)
    for part in q.split(QUERY_CHUNK):
        grouped, end = Quantised(*(x.unflatten(0, (kv_heads, -1)) for x in _heads(part, head_dim))), end + len(part)
        seen = (Quantised(x.integers[:, None, :end], x.scale[:, None, :end]) for x in (k, v))
        visible = arithmetic.visible_keys(real[:end], len(part), scoring.window)
        parts.append(arithmetic.attend(grouped, *seen, visible, scoring.cap, sinks).permute(2, 0, 1, 3).flatten(1))  # type: ignore[call-arg,arg-type]
    return torch.cat(parts)


def _product(sums: Sums, matrix: Packed, bias: Tensor | None, x: Tensor, rows: slice = slice(None)) -> Tensor:
    (integers, scale), own = matrix.quantise_input(x.reshape(-1, matrix.columns)), range(matrix.rows)[rows]
    chunks = (own[some] for some in row_chunks(len(own), matrix.columns, x.is_cuda))
    parts = torch.cat([sums(integers, matrix.integers(slice(some.start, some.stop)).T) for some in chunks], 1)
    y = arithmetic.rescale(parts, matrix.scales[rows], scale, None if bias is None else bias[rows])
    return y.view(*x.shape[:-1], len(own))


def _indexed(sums: Sums, x: Tensor, routes: Tensor, matrix: Packed, bias: Tensor | None, experts: int) -> Tensor:
    product = partial(_product, sums, matrix.stored_on(x.device), bias)
    return routing.by_expert(x, routes, experts, (matrix.rows, matrix.columns), product)


class Reference:
    """arithmetic.py on dense matrices. It runs on any device with float64 and uses none of our kernels."""

    rms_norm = staticmethod(arithmetic.rms_norm)
    head_norm = staticmethod(arithmetic.head_norm)
    rotary = staticmethod(arithmetic.rotary)
    rotate = staticmethod(arithmetic.rotate)
    gate = staticmethod(arithmetic.gate)
    add = staticmethod(arithmetic.add)
    scale = staticmethod(arithmetic.scale)
    cap = staticmethod(arithmetic.cap)
    route = staticmethod(routing.route)
    mix = staticmethod(routing.mix)

    def describe(self, device: str) -> str:
        return "float64 torch.matmul"

    def embed(self, ids: Tensor, matrix: Packed) -> Tensor:
        return matrix.floats(ids)

    def linear(self, x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
        return _product(arithmetic.integer_product, matrix.stored_on(x.device), bias, x)

    def indexed(self, x: Tensor, routes: Tensor, matrix: Packed, bias: Tensor | None, experts: int) -> Tensor:
        return _indexed(arithmetic.integer_product, x, routes, matrix, bias, experts)

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x[..., first : first + count].clone()

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer: int, head_dim: int, scoring: Scoring = PLAIN
    ) -> Tensor:
        stored, asked, home = batch.place(q, k, layer, head_dim, scoring.window)
        counts, parts = [span.new for span in stored.spans], []
        for span, *new in zip(stored.spans, *(x.flatten(0, 1).split(counts) for x in (k, v)), strict=True):
            stored.cache.write(home, span, *(_heads(x, head_dim) for x in new))
        for index, queries in enumerate(q.flatten(0, 1).split([span.new for span in asked.spans])):
            keys, values = asked.cache.read(home, span := asked.spans[index])
            mask = q.new_ones(span.length) if batch.mask is None else batch.mask[index, : span.length]
            parts.append(_attend(queries, keys, values, mask[-keys.scale.shape[1] :].bool(), scoring))
        return torch.cat(parts).view(q.shape)


def _csr_sums(x: Tensor, columns: Tensor) -> Tensor:
    from scipy.sparse import csr_array

    weights = columns.T.numpy()
    kept = weights != 0
    offsets = np.concatenate([[0], kept.sum(1).cumsum()])
    places = np.broadcast_to(np.arange(kept.shape[1]), kept.shape)[kept]
    matrix = csr_array((weights[kept].astype(np.int64), places, offsets), shape=kept.shape)
    return torch.from_numpy(matrix @ x.T.long().contiguous().numpy()).T.double().float()


class SciPy(Reference):
    """The reference with its weight products in int64 CSR."""

    def describe(self, device: str) -> str:
        return "int64 csr_array"

    def linear(self, x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
        return _product(_csr_sums, matrix.stored_on(x.device), bias, x)

    def indexed(self, x: Tensor, routes: Tensor, matrix: Packed, bias: Tensor | None, experts: int) -> Tensor:
        return _indexed(_csr_sums, x, routes, matrix, bias, experts)
