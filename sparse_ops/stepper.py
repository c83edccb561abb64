"""Runs a decoder over new tokens: as one native program where nothing watches its modules, else module by module."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .backend import ops
from .cache import KVCache
from .decoder import MLP, Attention, Block, Decoder
from .modules import DenseLinear, Embedding, Matrix, RMSNorm, Rotary, SparsifiedLinear
from .native import Native, Program

RECORDABLE = {
    Decoder,
    nn.ModuleList,
    Block,
    Attention,
    MLP,
    SparsifiedLinear,
    DenseLinear,
    Matrix,
    Embedding,
    RMSNorm,
    Rotary,
}
PREFILL_TOKENS = 256  # at a time, so that activations stay in the processor's caches


class Recording:
    """A decoder's programs, and what shows that the decoder has changed since."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.modules = decoder, list(decoder.modules())
        self.programs: dict[bool, Program] = {}
        self._fingerprint = self._take_fingerprint()
        self._hooks = [hooks for m in self.modules for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._hooks += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self.recordable = all(type(m) in RECORDABLE and "forward" not in vars(m) for m in self.modules)

    def _take_fingerprint(self) -> list[Any]:
        found: list[Any] = []
        for module in self.modules:
            held = vars(module)
            tensors = chain(held["_buffers"].values(), held["_parameters"].values(), [held.get("row_offsets")])
            found += [tensor.data_ptr() for tensor in tensors if tensor is not None]
            found += [*held["_modules"].values(), held.get("forward"), id(held.get("bias"))]
        return found

    def describes(self, decoder: Decoder) -> bool:
        return decoder is self.decoder and self._take_fingerprint() == self._fingerprint

    def is_watched(self) -> bool:
        return any(self._hooks)


class Stepper:
    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._promises: list[None] = []  # a list, because threads append and pop atomically

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Stepper, ()  # a copy of a model must not run on the addresses of the original

    def _current(self, decoder: Decoder, trust: bool) -> Recording:
        if self._recording is None or not (trust or self._recording.describes(decoder)):
            self._recording = Recording(decoder)
        return self._recording

    @contextmanager
    def unchanged(self, decoder: Decoder) -> Iterator[None]:
        """Inside, no module or tensor is replaced. Checking that at each token would slow a small model's decoding."""
        self._current(decoder, trust=False)
        self._promises.append(None)
        try:
            yield
        finally:
            self._promises.pop()

    @torch.compiler.disable
    def __call__(self, decoder: Decoder, tokens: Tensor, positions: Tensor, mask: Tensor, cache: KVCache) -> Tensor:
        """`tokens` are ids [batch, length] or embeddings [batch, length, width]. Extends the cache."""
        batch, length = positions.shape
        embedded, backend = tokens.ndim == 3, ops(tokens)
        recording = self._current(decoder, trust=bool(self._promises))
        cache.reserve(batch, length)
        if not isinstance(backend, Native) or not recording.recordable or recording.is_watched():
            hidden = decoder(tokens, positions, mask, cache, embedded)
            cache.length += length
            return hidden

        if not embedded:
            decoder.embed_tokens.check(tokens)
        if embedded not in recording.programs:
            width = decoder.embed_tokens.embedding_dim
            recording.programs[embedded] = Program(
                partial(decoder, embedded=embedded), width, cache.kv_heads, cache.head_dim
            )
        program, step, parts = recording.programs[embedded], max(1, PREFILL_TOKENS // batch), []
        if length <= step:
            hidden = program(backend, tokens, positions, mask, cache)
            cache.length += length
            return hidden
        for part, places in zip(tokens.split(step, 1), positions.split(step, 1), strict=True):
            parts.append(program(backend, part, places, mask[:, : cache.length + part.shape[1]], cache))
            cache.length += part.shape[1]
        return torch.cat(parts, 1)
