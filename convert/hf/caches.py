"""Our cache as transformers sees it, and transformers' caches as the decoder sees them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, QuantizedCache
from transformers.cache_utils import DynamicLayer

from ...sparse_ops import BadInput
from ...sparse_ops.arithmetic import BLOCK_NORM, MAX_KEYS, TINY
from ...sparse_ops.cache import CachedSequence, KVCache
from ...sparse_ops.model.watched import ReadOnly
from ...sparse_ops.slots import Span


class _LayerView(DynamicLayer):
    """One layer of a `KVCache`, to be read only. Its keys and values are the rounded ones, as floats.

    A sliding layer shows its last window of them.
    """

    is_initialized = True

    def __init__(self, store: KVCache, sequences: list[CachedSequence], index: int) -> None:
        self.store, self.sequences, self.index = store, sequences, index

    def _floats(self, side: int) -> Tensor:
        store, length, home = self.store, self.get_seq_length(), self.store.paging.homes[self.index]
        shown = min(length, store.paging.window) if store.paging.slides[home.group] else length
        floats = store.scales.new_empty(len(self.sequences), store.kv_heads, shown, store.head_dim)
        for row, sequence in zip(floats, self.sequences if shown else (), strict=False):
            integers, scale = store.read(home, Span(0, length, sequence.pages, sequence.dropped))[side]
            torch.mul(integers[:, -shown:], scale[:, -shown:], out=row)
        return ReadOnly.of(floats)

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise BadInput("only a samebits model can change a layer of its quantised cache; start with a DynamicCache")

    keys = property(lambda self: self._floats(0), _refuse)  # type: ignore[assignment]
    values = property(lambda self: self._floats(1), _refuse)  # type: ignore[assignment]
    update = _refuse

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.store.scales.device

    def get_seq_length(self) -> int:
        return next((x.length for x in self.sequences if self.index in x.layers), 0)


class QuantisedCache(DynamicCache):
    """The default cache: half the memory of float32, and the one that the native step uses."""

    def __init__(self, windows: Sequence[int | None], kv_heads: int, head_dim: int, device: torch.device) -> None:
        self.store, self._is_recording = KVCache(windows, kv_heads, head_dim, device), False
        self.sequences: list[CachedSequence] = []  # one for each row, all of one length
        Cache.__init__(self, layers=[_LayerView(self.store, self.sequences, index) for index in range(len(windows))])
        self._views = list(self.layers)

    def sequences_for(self, rows: int, kv_heads: int, head_dim: int) -> list[CachedSequence]:
        self.store.check_heads(kv_heads, head_dim)
        if self.layers != self._views:
            raise BadInput("the layers of the quantised cache were replaced; start with a DynamicCache")
        if rows != len(self.sequences):
            if self.get_seq_length():
                raise BadInput(f"the cache holds {len(self.sequences)} sequences, but the input has {rows}")
            self._replace([CachedSequence(kept_from=0 if self._is_recording else MAX_KEYS) for _ in range(rows)])
        return self.sequences

    def _replace(self, sequences: list[CachedSequence]) -> None:
        self.reset()
        self.sequences[:] = sequences

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if layer_idx:
            return super().get_seq_length(layer_idx)
        return self.sequences[0].length if self.sequences else 0  # even if block 0 was removed

    def reset(self) -> None:
        for sequence in self.sequences:
            self.store.truncate(sequence, 0)

    def crop(self, tokens: int) -> None:
        """Removes `-tokens` tokens, or keeps the first `tokens`."""
        for sequence in self.sequences:
            self.store.truncate(sequence, len(range(sequence.length)[: int(tokens) or None]))
        if self._is_recording:
            self.activate_past_recording()

    def activate_past_recording(self, *args: Any, **kwargs: Any) -> None:
        """How `generate` asks that a draft's tokens can be taken back at the next `crop`, however many they are."""
        self._is_recording = True
        for sequence in self.sequences:
            sequence.kept_from = sequence.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.get_seq_length():
            rows = torch.arange(len(self.sequences))[indices.cpu() if isinstance(indices, Tensor) else indices]
            self._replace([self.store.fork(self.sequences[row]) for row in rows.view(-1).tolist()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.sequences)).repeat_interleave(repeats))


def _holds_rounded(cache: Any) -> bool:
    """Whether a first or last token's keys and values are, in every layer, integers times a scale.

    Those of `_LayerView` are. An unrounded element comes so close to a whole number once in a hundred times.
    """
    telling = torch.zeros(())  # for each sequence and end: how many elements fit, or -inf once one does not
    for layer in cache.layers:
        if held := layer.get_seq_length():
            ends = [0, min(int(held), layer.keys.shape[2]) - 1]
            x = torch.cat([layer.keys[:, :, ends], layer.values[:, :, ends]], 1).cpu().double().abs()
            x = x / x.amax(-1, keepdim=True).clamp(min=TINY)
            peak = (BLOCK_NORM / x.norm(dim=-1, keepdim=True).clamp(min=1)).round()  # its integer, give or take 2
            tries = x * (peak + torch.arange(-2, 3).view(-1, 1, 1, 1, 1))
            fits = ((tries - tries.round()).abs() <= tries * 2**-22).all(-1).any(0).all(1)
            if not fits.any():
                return False
            telling = torch.where(fits, telling + ((x > 0) & (x < 1)).sum((1, 3)), -torch.inf)
    return bool(telling.max() >= 4)  # zeros and peaks are not counted: they fit any scale


class FloatCache:
    """Any transformers cache. It holds keys and values before they are quantised, so the bits are the same."""

    def __init__(self, cache: Cache, head_dim: int, past: int) -> None:
        if isinstance(cache, QuantizedCache):
            raise BadInput("transformers' quantized cache would change the bits; the default cache is already int16")
        if past and not torch.compiler.is_compiling() and _holds_rounded(cache):
            raise BadInput(
                "the cache holds rounded keys and values from the default cache, and rounding them again would "
                "change the bits; copy that cache with copy.deepcopy, or start with a DynamicCache"
            )
        self.cache, self.head_dim, self.past = cache, head_dim, past

    def extended(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys = self.past + k.shape[1]
        k, v = (x.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for x in (k, v))
        try:
            held = self.cache.update(k, v, layer)
        except (IndexError, RuntimeError) as error:
            raise BadInput(f"the cache is too small, or of another shape or type than the model's: {error}") from error
        spare = held[0].shape[2] - keys
        if held[0].dtype != torch.float32 or spare < 0 or (spare and isinstance(self.cache, DynamicCache)):
            raise BadInput(f"each layer of the cache must keep just the {keys} tokens so far, in float32")
        k, v = (x[:, :, :keys].transpose(1, 2).flatten(2) for x in held)
        return k, v
