"""Runs a decoder over new tokens: as a native program or a CUDA graph, or module by module if one is watched."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .backend import Value, ops
from .cache import KVCache
from .decoder import MLP, Attention, Block, Decoder, HeadNorm
from .errors import BadInput, about
from .exact import Checked
from .matrix import Matrix
from .modules import DenseLinear, Embedding, RMSNorm, Rotary, SparsifiedLinear
from .native import Native, Program
from .watched import Snapshot

if TYPE_CHECKING:
    from .gpu.graphs import Graphs

RECORDABLE = {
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

_trusted: ContextVar["Recording | None"] = ContextVar("samebits_trusted", default=None)  # see `Stepper.unchanged`


class Stack(NamedTuple):
    """What a call runs: the first `depth` blocks of a decoder, and then a head if there is one."""

    decoder: Decoder
    head: nn.Module | None
    depth: int

    def hidden(self, *inputs: Any, embedded: bool, states: list[Value] | None = None) -> Value:
        """Without a head, the decoder itself was called, so its hooks are running already."""
        run: Any = partial(Decoder.forward, self.decoder) if self.head is None else self.decoder
        return run(*inputs, embedded, self.depth, states)

    def finish(self, hidden: Value) -> Value:
        return hidden if self.head is None else self.head(hidden)

    def whole(self, *inputs: Any, embedded: bool) -> Value:
        return self.finish(self.hidden(*inputs, embedded=embedded))


def cache_layers(decoder: Decoder, depth: int | None = None) -> tuple[int, ...]:
    blocks = islice(decoder.layers, depth)
    return tuple(x.index for block in blocks for x in block.modules() if isinstance(x, Attention))


class Recording:
    """A model's programs, and what shows that it has changed since."""

    def __init__(self, decoder: Decoder, head: nn.Module | None) -> None:
        self.decoder, self.head, self.embedding = decoder, head, decoder.embed_tokens
        named = [
            *decoder.named_modules(prefix="model"),
            *([] if head is None else head.named_modules(prefix="lm_head")),
        ]
        for name, module in named:
            if isinstance(module, Checked):
                with about(name):
                    module.check_edits()
        modules = [module for _, module in named]
        self._made: dict[tuple[Any, ...], Any] = {}
        self._attributes = [vars(m) for m in modules]
        self._sizes = list(map(len, self._attributes))  # one more once `forward` is patched
        members = (held for m in modules for held in (m._modules, m._buffers, m._parameters))
        self._snapshot = Snapshot(members, every_address=True)
        self._hooks = [hooks for m in modules for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._hooks += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self._unhooked_at: int | None = None
        known = isinstance(decoder, Decoder) and all(type(m) in RECORDABLE for m in modules[1:])
        self._ours = known and not any("forward" in vars(m) or m._compiled_call_impl for m in modules)

    def describes(self, decoder: Decoder, head: nn.Module | None) -> bool:
        same = decoder is self.decoder and head is self.head and list(map(len, self._attributes)) == self._sizes
        return same and not self._snapshot.is_stale()

    def can_replay(self) -> bool:
        """While it is trusted, the search for hooks is repeated only if torch has registered one since."""
        registered = RemovableHandle.next_id
        if registered != self._unhooked_at or _trusted.get() is not self:
            self._unhooked_at = None if any(self._hooks) else registered
        return self._ours and self._unhooked_at is not None

    def layers(self, stack: Stack) -> tuple[int, ...]:
        if (key := ("layers", stack.depth)) not in self._made:
            self._made[key] = cache_layers(self.decoder, stack.depth)
        return self._made[key]

    def program(self, stack: Stack, embedded: bool, with_head: bool, cache: KVCache) -> Program:
        if (key := ("program", stack.depth, embedded, with_head)) not in self._made:
            forward = partial(stack.whole if with_head else stack.hidden, embedded=embedded)
            self._made[key] = Program(forward, self.embedding.embedding_dim, cache.kv_heads, cache.head_dim)
        return self._made[key]

    def graphs(self, stack: Stack) -> "Graphs":
        from .gpu.graphs import Graphs

        if (key := ("graphs", stack.depth)) not in self._made:
            self._made[key] = Graphs(partial(stack.whole, embedded=True))
        return self._made[key]


def kept(x: Tensor, keep: slice | Tensor) -> Tensor:
    """Of x [batch, length, width], as transformers reads `logits_to_keep`."""
    if isinstance(keep, slice) or keep.ndim != 2:
        return x[:, keep]
    return x[keep] if keep.dtype == torch.bool else x.take_along_dim(keep[..., None].to(x.device), 1)


class Stepper:
    def __init__(self) -> None:
        self._recording: Recording | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Stepper, ()  # a copy of a model must not run on the addresses of the original

    def forget(self) -> None:
        """Lets go of the tensors that the programs hold."""
        self._recording = None

    def _current(self, decoder: Decoder, head: nn.Module | None) -> Recording:
        recording = self._recording
        if recording is None or not (recording is _trusted.get() or recording.describes(decoder, head)):
            recording = self._recording = Recording(decoder, head)
        return recording

    @contextmanager
    def unchanged(self, decoder: Decoder, head: nn.Module) -> Iterator[None]:
        """Looks for edits before and after, since looking at each token would slow a small model's decoding."""
        token = _trusted.set(recording := self._current(decoder, head))
        try:
            yield
        finally:
            _trusted.reset(token)
        if recording.can_replay() and not recording.describes(decoder, head):
            raise BadInput("a module or tensor was changed while `generate` was running; change it between calls")

    @torch.compiler.disable
    def __call__(
        self,
        stack: Stack,
        tokens: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: KVCache,
        keep: slice | Tensor,
        states: list[Tensor] | None = None,
    ) -> Tensor:
        """Extends the cache, and gives the stack's output for the tokens that `keep` selects.

        `tokens` are ids [batch, length] or embeddings [batch, length, width].
        """
        batch, length = positions.shape
        embedded, backend = tokens.ndim == 3, ops(tokens)
        recording = self._current(stack.decoder, stack.head)
        cache.claim(recording.layers(stack))
        cache.reserve(batch, length)
        replay = states is None and recording.can_replay()
        if replay and length == 1 and getattr(backend, "replays_graphs", False):
            x = tokens if embedded else recording.embedding(tokens)
            output = recording.graphs(stack)(backend, x, positions, mask, cache)  # type: ignore[arg-type]
            cache.length += 1
            return kept(output, keep)
        if not replay or not isinstance(backend, Native):
            hidden = stack.hidden(tokens, positions, mask, cache, embedded=embedded, states=states)
            cache.length += length
            return stack.finish(kept(hidden, keep))

        if not embedded:
            recording.embedding.check(tokens)
        step = max(1, PREFILL_TOKENS // batch)
        if length <= step and isinstance(keep, slice) and len(range(length)[keep]) == length:
            output = recording.program(stack, embedded, True, cache)(backend, tokens, positions, mask, cache)
            cache.length += length
            return output
        program, parts = recording.program(stack, embedded, False, cache), []
        for part, places in zip(tokens.split(step, 1), positions.split(step, 1), strict=True):
            parts.append(program(backend, part, places, mask[:, : cache.length + part.shape[1]], cache))
            cache.length += part.shape[1]
        return stack.finish(kept(torch.cat(parts, 1), keep))
