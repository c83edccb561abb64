"""Runs a decoder over new tokens: as a native program or a CUDA graph, or module by module if one is watched."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .backend import Value, ops
from .cache import KVCache
from .decoder import MLP, Attention, Block, Decoder, HeadNorm
from .modules import DenseLinear, Embedding, Matrix, RMSNorm, Rotary, SparsifiedLinear
from .native import Native, Program

if TYPE_CHECKING:
    from .gpu.graphs import Graphs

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
    HeadNorm,
    Rotary,
}
PREFILL_TOKENS = 256  # at a time, so that activations stay in the processor's caches


class Recording:
    """A model's programs, and what shows that it has changed since."""

    def __init__(self, decoder: Decoder, head: nn.Module) -> None:
        self.decoder, self.head, self.embedding = decoder, head, decoder.embed_tokens
        self.modules = [*decoder.modules(), *head.modules()]
        self._programs: dict[tuple[bool, bool], Program] = {}
        self._fingerprint = self._take_fingerprint()
        self._hooks = [hooks for m in self.modules for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._hooks += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self._ours = all(type(m) in RECORDABLE and "forward" not in vars(m) for m in self.modules)

    def _take_fingerprint(self) -> list[Any]:
        found: list[Any] = []
        for module in self.modules:
            held = vars(module)
            if isinstance(module, Matrix) and module.runs is not None:
                found += [x.data_ptr() for x in module.packed.runs or ()]  # made again if the values were edited
            tensors = chain(held["_buffers"].values(), held["_parameters"].values(), [held.get("row_offsets")])
            found += [tensor.data_ptr() for tensor in tensors if tensor is not None]
            found += [*held["_modules"].values(), held.get("forward"), id(held.get("bias"))]
        return found

    def describes(self, decoder: Decoder, head: nn.Module) -> bool:
        return decoder is self.decoder and head is self.head and self._take_fingerprint() == self._fingerprint

    def can_replay(self) -> bool:
        return self._ours and not any(self._hooks)

    def program(self, embedded: bool, with_head: bool, cache: KVCache) -> Program:
        if (embedded, with_head) not in self._programs:

            def forward(*inputs: Any) -> Value:
                hidden = self.decoder(*inputs, embedded)
                return self.head(hidden) if with_head else hidden

            width = self.embedding.embedding_dim
            self._programs[embedded, with_head] = Program(forward, width, cache.kv_heads, cache.head_dim)
        return self._programs[embedded, with_head]

    @cached_property
    def graphs(self) -> "Graphs":
        from .gpu.graphs import Graphs

        decoder, head = self.decoder, self.head  # not `self`: a cycle would keep the graphs' memory
        return Graphs(lambda *inputs: head(decoder(*inputs, True)))


class Stepper:
    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._promises: list[None] = []  # a list, because threads append and pop atomically

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Stepper, ()  # a copy of a model must not run on the addresses of the original

    def _current(self, decoder: Decoder, head: nn.Module, trust: bool) -> Recording:
        if self._recording is None or not (trust or self._recording.describes(decoder, head)):
            self._recording = Recording(decoder, head)
        return self._recording

    @contextmanager
    def unchanged(self, decoder: Decoder, head: nn.Module) -> Iterator[None]:
        """Inside, no module or tensor is replaced. Checking that at each token would slow a small model's decoding."""
        self._current(decoder, head, trust=False)
        self._promises.append(None)
        try:
            yield
        finally:
            self._promises.pop()

    @torch.compiler.disable
    def __call__(
        self,
        decoder: Decoder,
        head: nn.Module,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: KVCache,
        keep: slice | Tensor,
    ) -> Tensor:
        """Extends the cache, and gives the logits of the tokens that `keep` selects.

        `tokens` are ids [batch, length] or embeddings [batch, length, width].
        """
        batch, length = positions.shape
        embedded, backend = tokens.ndim == 3, ops(tokens)
        recording = self._current(decoder, head, trust=bool(self._promises))
        cache.reserve(batch, length)
        if length == 1 and getattr(backend, "replays_graphs", False) and recording.can_replay():
            x = tokens if embedded else recording.embedding(tokens)
            logits = recording.graphs(backend, x, positions, mask, cache)  # type: ignore[arg-type]
            cache.length += 1
            return logits[:, keep]
        if not isinstance(backend, Native) or not recording.can_replay():
            hidden = decoder(tokens, positions, mask, cache, embedded)
            cache.length += length
            return head(hidden[:, keep])

        if not embedded:
            recording.embedding.check(tokens)
        step = max(1, PREFILL_TOKENS // batch)
        if length <= step and isinstance(keep, slice) and len(range(length)[keep]) == length:
            logits = recording.program(embedded, True, cache)(backend, tokens, positions, mask, cache)
            cache.length += length
            return logits
        program, parts = recording.program(embedded, False, cache), []
        for part, places in zip(tokens.split(step, 1), positions.split(step, 1), strict=True):
            parts.append(program(backend, part, places, mask[:, : cache.length + part.shape[1]], cache))
            cache.length += part.shape[1]
        return head(torch.cat(parts, 1)[:, keep])
