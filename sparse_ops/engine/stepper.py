"""Runs a decoder over new tokens: as a native program or a CUDA graph, or module by module if one is watched."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..arithmetic import MAX_KEYS
from ..backends import ops
from ..backends.native import Native, Program
from ..backends.opaque import not_compiled
from ..batch import Batch, Value
from ..cache import CachedSequence, KVCache
from ..errors import BadInput, about
from ..model.decoder import MLP, Attention, Block, Decoder, FusedMLP, HeadNorm
from ..model.exact import Checked
from ..model.experts import Experts, Mixture, Routing
from ..model.matrix import Matrix
from ..model.modules import DenseLinear, Embedding, RMSNorm, Rotary, SparsifiedLinear
from ..model.settings import Cap, Scale
from ..model.watched import Snapshot
from ..paging import Paging
from ..slots import Slots

if TYPE_CHECKING:
    from ..backends.gpu.cuda_graphs import Graphs

LEAVES = (SparsifiedLinear, DenseLinear, Matrix, Embedding, RMSNorm, HeadNorm, Rotary, Scale, Cap, Routing)
RECORDABLE: dict[type[nn.Module], Any] = {
    kind: kind.forward for kind in (nn.ModuleList, Block, Attention, MLP, FusedMLP, Mixture, Experts, *LEAVES)
}
PREFILL_TOKENS = 256  # at a time, so that activations stay in the processor's caches

_trusted: ContextVar["Recording | None"] = ContextVar("samebits_trusted", default=None)  # see `Stepper.unchanged`


def kept(x: Tensor, keep: slice | Tensor) -> Tensor:
    """Of x [batch, length, width], as transformers reads `logits_to_keep`."""
    if isinstance(keep, slice) or keep.ndim != 2:
        return x[:, keep]
    return x[keep] if keep.dtype == torch.bool else x.take_along_dim(keep[..., None].to(x.device), 1)


class Stack(NamedTuple):
    """What a call runs: the first `depth` blocks of a decoder, and then a head if there is one."""

    decoder: Decoder
    head: nn.Module | None
    depth: int

    def hidden(self, tokens: Value, batch: Batch, embedded: bool, states: list[Value] | None = None) -> Value:
        """Without a head, the decoder itself was called, so its hooks are running already."""
        run: Any = partial(Decoder.forward, self.decoder) if self.head is None else self.decoder
        return run(tokens, batch, embedded, self.depth, states)

    def finish(self, hidden: Value) -> Value:
        return hidden if self.head is None else self.decoder.logits(self.head, hidden)

    def whole(self, tokens: Value, batch: Batch, embedded: bool) -> Value:
        return self.finish(self.hidden(tokens, batch, embedded))

    def run(self, tokens: Tensor, batch: Batch, keep: slice | Tensor, states: list[Tensor] | None = None) -> Tensor:
        """Module by module."""
        return self.finish(kept(self.hidden(tokens, batch, tokens.ndim == 3, states), keep))


def cache_layers(decoder: Decoder, depth: int | None = None) -> tuple[int, ...]:
    blocks = islice(decoder.layers, depth)
    return tuple(x.index for block in blocks for x in block.modules() if isinstance(x, Attention))


def _obstacle(module: nn.Module, is_root: bool) -> str | None:
    """Why a program could not stand in for it."""
    if "forward" in vars(module) or module._compiled_call_impl:
        return "has had its forward replaced or compiled"
    if isinstance(module, Decoder) if is_root else RECORDABLE.get(type(module)) is type(module).forward:
        return None
    return "has had its forward replaced" if type(module) in RECORDABLE else f"is a {type(module).__name__}"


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
        self._modules, self._attributes = modules, [vars(m) for m in modules]
        self._code = self._code_marks()
        members = (held for m in modules for held in (m._modules, m._buffers, m._parameters))
        self._snapshot = Snapshot(members)
        self._hooks = [hooks for m in modules for hooks in (m._forward_hooks, m._forward_pre_hooks)]
        self._hooks += [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self._unhooked_at: int | None = None
        obstacles = [(name, m, why) for name, m in named if (why := _obstacle(m, m is decoder))]
        self._ours = not obstacles
        # Another kind of matrix is split or streamed, which the user asked for.
        for name, _, why in [x for x in obstacles if not isinstance(x[1], Matrix)][:1]:
            warnings.warn(f"{name} {why}, so each step runs module by module, which is slower", stacklevel=2)

    def _code_marks(self) -> list[Any]:
        """A module has one more attribute once its `forward` is patched."""
        return [*map(len, self._attributes), *map(type, self._modules), *(kind.forward for kind in RECORDABLE)]

    def describes(self, decoder: Decoder, head: nn.Module | None) -> bool:
        same = decoder is self.decoder and head is self.head and self._code_marks() == self._code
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

    def program(self, stack: Stack, embedded: bool, with_head: bool, paging: Paging) -> Program:
        if (key := ("program", stack.depth, embedded, with_head, paging)) not in self._made:
            forward = partial(stack.whole if with_head else stack.hidden, embedded=embedded)
            self._made[key] = Program(forward, self.embedding.embedding_dim, paging)
        return self._made[key]

    def graphs(self, stack: Stack) -> "Graphs":
        from ..backends.gpu.cuda_graphs import Graphs

        if (key := ("graphs", stack.depth)) not in self._made:
            self._made[key] = Graphs(partial(stack.whole, embedded=True))
        return self._made[key]


class Stepper:
    def __init__(self, looks_for_edits: bool = True) -> None:
        self._recording: Recording | None = None
        self._looks_for_edits = looks_for_edits

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Stepper, ()  # a copy of a model must not run on the addresses of the original

    def forget(self) -> None:
        """Lets go of the tensors that the programs hold."""
        self._recording = None

    def _current(self, decoder: Decoder, head: nn.Module | None) -> Recording:
        recording = self._recording
        is_trusted = not self._looks_for_edits or recording is _trusted.get()
        if recording is None or not (is_trusted or recording.describes(decoder, head)):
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

    @not_compiled
    def __call__(
        self,
        stack: Stack,
        tokens: Tensor,
        batch: Batch,
        cache: KVCache,
        counts: Mapping[CachedSequence, int],
        keep: slice | Tensor,
        states: list[Tensor] | None = None,
    ) -> Tensor:
        """Adds so many of the tokens to each sequence in turn, and gives the output for those that `keep` selects.

        `tokens` are ids [rows, length] or embeddings [rows, length, width]. After an error, no sequence has grown.
        """
        recording = self._current(stack.decoder, stack.head)
        replays = states is None and recording.can_replay()
        slots = cache.reserve(counts, recording.layers(stack), batch.mask, PREFILL_TOKENS if replays else MAX_KEYS)
        try:
            if replays:
                output = _replay(recording, stack, tokens, batch, slots, keep)
            else:
                output = stack.run(tokens, batch._replace(slots=slots), keep, states)
        except BaseException:
            for sequence in counts:  # a ring must not outlive its step
                cache.truncate(sequence, sequence.length)
            raise
        cache.commit(counts, slots, PREFILL_TOKENS)
        return output


def _replay(
    recording: Recording, stack: Stack, tokens: Tensor, batch: Batch, slots: Slots, keep: slice | Tensor
) -> Tensor:
    positions, mask, embedded, backend = batch.positions, batch.mask, tokens.ndim == 3, ops(tokens)
    (rows, length), count = positions.shape, positions.numel()
    if count == len(slots.spans) and getattr(backend, "replays_graphs", False):
        x = (tokens if embedded else recording.embedding(tokens)).reshape(count, 1, -1)
        output = recording.graphs(stack)(backend, x, positions.reshape(count, 1), mask, slots)  # type: ignore[arg-type]
        return kept(output.view(rows, length, -1), keep)
    paging, is_short = slots.cache.paging, count <= PREFILL_TOKENS or length == 1
    if not isinstance(backend, Native):
        if is_short or not paging.window:
            return stack.run(tokens, batch._replace(slots=slots), keep)

        def run(tokens: Tensor, positions: Tensor, mask: Tensor | None, part: Slots) -> Tensor:
            mask = None if mask is None else mask[:, : part.keys]
            return stack.hidden(tokens[None], Batch(positions[None], mask, part), embedded)[0]
    else:
        if not embedded:
            recording.embedding.check(tokens)
        if is_short and isinstance(keep, slice) and len(range(length)[keep]) == length:
            return recording.program(stack, embedded, True, paging)(backend, tokens, positions, mask, slots)
        run = partial(recording.program(stack, embedded, False, paging), backend)  # type: ignore[assignment]

    tokens, positions = tokens.flatten(0, 1), positions.flatten()
    parts = [
        run(tokens[some], positions[some], None if mask is None else mask[sequences], part)
        for some, sequences, part in slots.parts(PREFILL_TOKENS)
    ]
    return stack.finish(kept(torch.cat(parts).view(rows, length, -1), keep))
