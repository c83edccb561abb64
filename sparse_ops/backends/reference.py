"""The back ends that are plain enough to trust: dense `torch.matmul`, and SciPy's integer CSR product."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .. import arithmetic
from ..arithmetic import Quantised
from ..batch import Batch
from ..formats.packed import Packed, row_chunks

QUERY_CHUNK = 128  # keeps attention's memory linear in the context


def _heads(x: Tensor, head_dim: int) -> Quantised:
    """[tokens, heads * dim] to [heads, tokens, dim]."""
    return arithmetic.quantise(x.unflatten(-1, (-1, head_dim)).transpose(0, 1))


def _attend(q: Tensor, k: Quantised, v: Quantised, mask: Tensor | None) -> Tensor:
    """For one sequence, whose last tokens are q."""
    kv_heads, keys, head_dim = k.integers.shape
    k, v = (Quantised(x.integers.unsqueeze(1), x.scale.unsqueeze(1)) for x in (k, v))
    places, real = torch.arange(keys, device=q.device), True if mask is None else mask[:keys].bool()
    parts = []
    for part, own in zip(q.split(QUERY_CHUNK), places[keys - len(q) :].split(QUERY_CHUNK), strict=True):
        grouped = Quantised(*(x.unflatten(0, (kv_heads, -1)) for x in _heads(part, head_dim)))
        parts.append(arithmetic.attend(grouped, k, v, (places <= own[:, None]) & real).permute(2, 0, 1, 3).flatten(1))
    return torch.cat(parts)


def _product(x: Tensor, matrix: Packed, bias: Tensor | None, sums: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`sums` takes int16 [tokens, n] and int16 [n, rows]."""
    matrix = matrix.stored_on(x.device)
    integers, scale = matrix.quantise_input(x.reshape(-1, matrix.columns))
    parts = [sums(integers, matrix.integers(rows).T) for rows in row_chunks(matrix.rows, matrix.columns, x.is_cuda)]
    return arithmetic.rescale(torch.cat(parts, 1), matrix.scales, scale, bias).view(*x.shape[:-1], matrix.rows)


class Reference:
    """arithmetic.py on dense matrices. It runs on any device with float64 and uses none of our kernels."""

    rms_norm = staticmethod(arithmetic.rms_norm)
    head_norm = staticmethod(arithmetic.head_norm)
    rotary = staticmethod(arithmetic.rotary)
    rotate = staticmethod(arithmetic.rotate)
    gate = staticmethod(arithmetic.gate)
    add = staticmethod(arithmetic.add)

    def describe(self, device: str) -> str:
        return "float64 torch.matmul"

    def embed(self, ids: Tensor, matrix: Packed) -> Tensor:
        return matrix.floats(ids)

    def linear(self, x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
        return _product(x, matrix, bias, arithmetic.integer_product)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer: int, head_dim: int) -> Tensor:
        stored, asked, layer = batch.place(q, k, layer, head_dim)
        counts, parts = [span.new for span in stored.spans], []
        for span, *new in zip(stored.spans, *(x.flatten(0, 1).split(counts) for x in (k, v)), strict=True):
            stored.cache.write(layer, span, *(_heads(x, head_dim) for x in new))
        for index, queries in enumerate(q.flatten(0, 1).split([span.new for span in asked.spans])):
            keys, values = asked.cache.read(layer, asked.spans[index].pages, asked.spans[index].length)
            parts.append(_attend(queries, keys, values, None if batch.mask is None else batch.mask[index]))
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
        return _product(x, matrix, bias, _csr_sums)
