"""A model as the engine sees it: tokens go into sequences, and logits come out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor, nn

from ..batch import Batch
from ..cache import CachedSequence, KVCache
from ..model.architecture import Architecture
from ..model.decoder import Decoder
from .stepper import Stack, Stepper, cache_layers

Feeds = Mapping[CachedSequence, Sequence[int]]  # each sequence's new tokens


@dataclass(frozen=True)
class Model:
    """With the default `stepper`, its modules must not be changed."""

    decoder: Decoder
    head: nn.Module
    architecture: Architecture
    stepper: Stepper = field(default_factory=lambda: Stepper(looks_for_edits=False))

    @cached_property
    def device(self) -> torch.device:
        return self.decoder.rotary_emb.frequencies.device

    @cached_property
    def layers(self) -> tuple[int, ...]:
        return cache_layers(self.decoder, len(self.architecture.blocks))

    @property
    def context_limit(self) -> int:
        return self.architecture.context_limit

    def new_cache(self, pages: int = 0) -> KVCache:
        layout = self.architecture
        return KVCache(layout.windows, layout.kv_heads, layout.head_dim, self.device, pages)

    def step(
        self, cache: KVCache, feeds: Feeds, rows: Sequence[int], states: list[Tensor] | None = None
    ) -> Sequence[Tensor]:
        """One pass with no padding. Each sequence gets the logits of so many of its last tokens, at least one."""
        counts = {sequence: len(ids) for sequence, ids in feeds.items()}
        places = [*chain(*(range(sequence.length, sequence.length + count) for sequence, count in counts.items()))]
        ids, positions = (torch.from_numpy(np.array([x])).to(self.device) for x in ([*chain(*feeds.values())], places))
        keep: slice | Tensor = slice(None)
        if sum(rows) < len(places):
            ends = accumulate(counts.values())
            keep = torch.tensor([*chain(*(range(end - count, end) for end, count in zip(ends, rows, strict=True)))])
        stack = Stack(self.decoder, self.head, len(self.architecture.blocks))
        logits = self.stepper(stack, ids, Batch(positions), cache, counts, keep, states)[0]
        return [logits] if len(rows) == 1 else logits.split(list(rows))
