"""The quantised key and value cache, in the layout that the kernels read (see `Head` in native/kernels.h)."""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from .arithmetic import MAX_KEYS, Quantised
from .backend import Value, ops
from .errors import BadInput

KEY_BLOCK = 32


class Cache(Protocol):
    def attend(self, layer: int, q: Value, k: Value, v: Value, mask: Value) -> Value:
        """Adds k and v, and attends over all that the layer then holds."""


class KVCache:
    """Each key and value is quantised once, to int16 and a scale. `reserve` before a step; add to `length` after."""

    def __init__(self, layers: int, kv_heads: int, head_dim: int, device: torch.device | str) -> None:
        self.head_dim, self.padded_dim, self.kv_heads = head_dim, -(-head_dim // 16) * 16, kv_heads
        self.length = 0
        self.filled: tuple[int, ...] = ()  # the layers that hold all `length` tokens
        self.integers = torch.zeros(layers, 0, kv_heads, 2, 0, dtype=torch.int16, device=device)
        self.scales = torch.zeros(layers, 0, kv_heads, 2, 0, dtype=torch.float32, device=device)

    @property
    def batch(self) -> int:
        return self.scales.shape[1]

    @property
    def capacity(self) -> int:
        return self.scales.shape[-1]

    def reserve(self, batch: int, tokens: int) -> None:
        """Makes room for `tokens` more. It grows by a quarter, so copying stays linear in the context."""
        if batch != self.batch:
            if self.length:
                raise BadInput(f"the cache holds {self.batch} sequences, but the input has {batch}")
            empty = (len(self.scales), batch, self.kv_heads, 2, 0)
            self.integers, self.scales = self.integers.new_zeros(empty), self.scales.new_zeros(empty)
        needed = self.length + tokens
        if needed > MAX_KEYS:
            raise BadInput(f"{needed} tokens are more than the limit of {MAX_KEYS}")
        if needed > self.capacity:
            wanted = min(max(needed, self.capacity + max(self.capacity // 4, 2 * KEY_BLOCK)), MAX_KEYS)
            extra = -(-wanted // KEY_BLOCK) * KEY_BLOCK - self.capacity
            self.integers = pad(self.integers, (0, extra * self.padded_dim))
            self.scales = pad(self.scales, (0, extra))

    def claim(self, layers: tuple[int, ...]) -> None:
        """The next step extends these layers: fewer than the last, if it exits early, but never more."""
        if layers == self.filled:
            return
        if max(layers, default=0) >= len(self.scales):
            raise BadInput(f"the cache has {len(self.scales)} layers, but the model uses layer {max(layers)}")
        is_shared = len(set(layers)) < len(layers)
        if self.length and is_shared:
            raise BadInput("two blocks use the same layer of the cache; pass use_cache=False")
        if self.length and not set(layers) <= set(self.filled):
            raise BadInput(f"the cache was filled by only {len(self.filled)} of the {len(layers)} blocks that now run")
        self.filled = () if is_shared else layers

    def select(self, sequences: Any) -> None:
        """By any index of the batch."""
        sequences = torch.arange(self.batch)[sequences.cpu() if isinstance(sequences, Tensor) else sequences]
        sequences = sequences.view(-1).to(self.scales.device)
        self.integers, self.scales = self.integers[:, sequences].contiguous(), self.scales[:, sequences].contiguous()

    def attend(self, layer: int, q: Value, k: Value, v: Value, mask: Value) -> Value:
        return ops(q).attend_cached(q, k, v, mask, self, layer)

    def _places(self, first: int, last: int) -> tuple[Tensor, Tensor]:
        """Where [token, dim] lies in a head's keys and in its values."""
        token = torch.arange(first, last, device=self.scales.device)[:, None]
        dim = torch.arange(self.head_dim, device=self.scales.device)
        block, within = token // KEY_BLOCK, token % KEY_BLOCK
        keys = (block * self.padded_dim + dim // 2 * 2) * KEY_BLOCK + within * 2 + dim % 2
        return keys, (token // 2 * self.padded_dim + dim) * 2 + token % 2

    def write(self, layer: int, k: Quantised, v: Quantised) -> None:
        """Stores [batch, kv_heads, tokens, dim] after `length`."""
        last = self.length + k.integers.shape[2]
        for side, (new, places) in enumerate(zip((k, v), self._places(self.length, last), strict=True)):
            self.integers[layer, :, :, side][..., places] = new.integers
            self.scales[layer, :, :, side, self.length : last] = new.scale[..., 0]

    def read(self, layer: int, tokens: int) -> tuple[Quantised, Quantised]:
        k, v = (
            Quantised(self.integers[layer, :, :, side][..., places], self.scales[layer, :, :, side, :tokens, None])
            for side, places in enumerate(self._places(0, tokens))
        )
        return k, v
