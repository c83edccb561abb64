"""Our cache as transformers sees it, and transformers' caches as the decoder sees them."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import DynamicLayer

from ...sparse_ops import BadInput
from ...sparse_ops.backend import ops
from ...sparse_ops.cache import KVCache


class _LayerView(DynamicLayer):
    """One layer of a `KVCache`, to be read only. Its keys and values are the rounded ones, as floats."""

    is_initialized = True

    def __init__(self, store: KVCache, index: int) -> None:
        self.store, self.index = store, index

    def _floats(self, side: int) -> Tensor:
        integers, scale = self.store.read(self.index, self.store.length)[side]
        return integers * scale

    keys = property(lambda self: self._floats(0))  # type: ignore[assignment]
    values = property(lambda self: self._floats(1))  # type: ignore[assignment]

    def get_seq_length(self) -> int:
        return self.store.length

    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise BadInput("only a samebits model can extend its quantised cache; pass a DynamicCache to hold floats")


class QuantisedCache(DynamicCache):
    """The default cache: half the memory of float32, and the one that the native step uses."""

    def __init__(self, layers: int, kv_heads: int, head_dim: int, device: torch.device) -> None:
        self.store = KVCache(layers, kv_heads, head_dim, device)
        Cache.__init__(self, layers=[_LayerView(self.store, index) for index in range(layers)])

    def reset(self) -> None:
        self.store.length = 0

    def crop(self, tokens: int) -> None:
        """Removes `-tokens` tokens, or keeps the first `tokens`."""
        length, tokens = self.store.length, int(tokens)
        self.store.length = min(tokens, length) if tokens > 0 else max(length + tokens, 0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.store.length:
            self.store.select(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.store.batch).repeat_interleave(repeats))


class FloatCache:
    """Any transformers cache. It holds keys and values before they are quantised, so the bits are the same."""

    def __init__(self, cache: Cache, head_dim: int) -> None:
        self.cache, self.head_dim = cache, head_dim

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        k, v = (x.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for x in (k, v))
        held = self.cache.update(k, v, layer)
        if held[0].dtype != torch.float32 or held[0].shape[2] < mask.shape[1]:
            raise BadInput(f"the cache must keep all {mask.shape[1]} tokens in float32")
        k, v = (x[:, :, : mask.shape[1]].transpose(1, 2).flatten(2) for x in held)
        return ops(q).attend(q, k, v, mask, self.head_dim)
