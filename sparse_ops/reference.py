"""The back ends that are plain enough to trust: dense `torch.matmul`, and SciPy's integer CSR product."""

import numpy as np
import torch
from torch import Tensor

from . import arithmetic
from .arithmetic import Quantised
from .cache import KVCache
from .packed import Packed, row_chunks

QUERY_CHUNK = 128  # keeps attention's memory linear in the context


def _heads(x: Tensor, head_dim: int) -> Quantised:
    """[batch, tokens, heads * dim] to [batch, heads, tokens, dim]."""
    return arithmetic.quantise(x.unflatten(-1, (-1, head_dim)).transpose(1, 2))


def _attend(q: Tensor, k: Quantised, v: Quantised, mask: Tensor) -> Tensor:
    _, kv_heads, keys, head_dim = k.integers.shape
    k, v = (Quantised(x.integers.unsqueeze(2), x.scale.unsqueeze(2)) for x in (k, v))
    places = torch.arange(keys, device=q.device)
    parts = []
    for part, own in zip(q.split(QUERY_CHUNK, 1), places[keys - q.shape[1] :].split(QUERY_CHUNK), strict=True):
        grouped = Quantised(*(x.unflatten(1, (kv_heads, -1)) for x in _heads(part, head_dim)))
        visible = (places <= own[:, None]) & mask[:, None, None, None, :].bool()
        parts.append(arithmetic.attend(grouped, k, v, visible).permute(0, 3, 1, 2, 4).flatten(2))
    return torch.cat(parts, 1)


class Reference:
    """arithmetic.py on dense matrices. It runs on any device with float64 and uses none of our kernels."""

    rms_norm = staticmethod(arithmetic.rms_norm)
    head_norm = staticmethod(arithmetic.head_norm)
    rotary = staticmethod(arithmetic.rotary)
    rotate = staticmethod(arithmetic.rotate)
    gate = staticmethod(arithmetic.gate)
    add = staticmethod(arithmetic.add)

    def sums(self, x: Tensor, weights: Tensor) -> Tensor:
        """int16 [tokens, n] by int16 [rows, n]."""
        return arithmetic.integer_product(x, weights.T)

    def embed(self, ids: Tensor, matrix: Packed) -> Tensor:
        return matrix.integers(ids).float() * matrix.scales[ids].unsqueeze(-1)

    def linear(self, x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
        integers, scale = arithmetic.quantise(x.reshape(-1, matrix.columns))
        matrix, chunks = matrix.stored_on(x.device), row_chunks(matrix.rows, matrix.columns, x.is_cuda)
        sums = [self.sums(integers, matrix.integers(rows)) for rows in chunks]
        return arithmetic.rescale(torch.cat(sums, 1), matrix.scales, scale, bias).view(*x.shape[:-1], matrix.rows)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, head_dim: int) -> Tensor:
        return _attend(q, _heads(k, head_dim), _heads(v, head_dim), mask)

    def attend_cached(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cache: KVCache, layer: int) -> Tensor:
        cache.write(layer, _heads(k, cache.head_dim), _heads(v, cache.head_dim))
        return _attend(q, *cache.read(layer, mask.shape[1]), mask)


class SciPy(Reference):
    """The reference with its weight products in int64 CSR."""

    def sums(self, x: Tensor, weights: Tensor) -> Tensor:
        from scipy.sparse import csr_array

        kept = weights.numpy() != 0
        offsets = np.concatenate([[0], kept.sum(1).cumsum()])
        columns = np.broadcast_to(np.arange(kept.shape[1]), kept.shape)[kept]
        matrix = csr_array((weights.numpy()[kept].astype(np.int64), columns, offsets), shape=kept.shape)
        return torch.from_numpy(matrix @ x.T.long().contiguous().numpy()).T.double().float()
