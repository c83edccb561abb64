"""A decoding step as a CUDA graph: one launch instead of hundreds from Python."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...batch import Batch
from ...dispatch import use_backend
from ...errors import BadInput
from ...paging import pages_for
from ...slots import HEADER, Slots
from .attention import DeviceSlots, device_table
from .capture import capturing, graph_lock
from .eager import Triton

Forward = Callable[[Tensor, Batch], Tensor]  # embeddings to logits
FEWEST_KEYS = 1024
KEPT_GRAPHS = 8


def _room(keys: int) -> int:
    """Few sizes, since each needs a graph."""
    room = FEWEST_KEYS
    while room < keys:
        room *= 4
    return room


class _Graph:
    """For one shape of input, and up to `keys` keys, of which the cache holds up to `held`."""

    def __init__(self, x: Tensor, slots: Slots, keys: int, held: int) -> None:
        self.x = x.new_empty(x.shape)
        self.positions = x.new_empty(x.shape[:2], dtype=torch.int64)
        self.mask = x.new_zeros(len(x), keys, dtype=torch.int64)
        table = self.mask.new_zeros(len(slots.cache.paging.slides), len(x), HEADER + pages_for(held))
        self.slots = DeviceSlots.of(slots.cache, table)
        self.batch = Batch(self.positions, self.mask, self.slots)  # type: ignore[arg-type]
        self.backend, self.graph = Triton(), torch.cuda.CUDAGraph()

    def feed(self, x: Tensor, positions: Tensor, mask: Tensor | None, slots: Slots) -> None:
        self.x.copy_(x)
        self.positions.copy_(positions)
        self.mask[:, : slots.keys] = 1 if mask is None else mask if mask.dtype == torch.int64 else mask.bool()
        self.slots.pointed_at(slots.cache).table[..., : HEADER + pages_for(slots.held)] = device_table(slots)

    def capture(self, forward: Forward) -> None:
        # torch hands the same 32 streams of each priority round, and would capture what another thread put on this
        # one. Few programs take the urgent ones.
        stream = torch.cuda.Stream(priority=-1)
        with use_backend(self.backend):
            forward(self.x, self.batch)  # compiles. The replay stores the same keys and values again.
            with capturing(self.graph, stream):
                self.logits = forward(self.x, self.batch)


class Graphs:
    """A model's most recently used graphs."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._graphs: dict[tuple[object, ...], _Graph] = {}

    def __call__(self, backend: Triton, x: Tensor, positions: Tensor, mask: Tensor | None, slots: Slots) -> Tensor:
        """Each sequence adds one token."""
        if (cache := slots.cache).scales.device != x.device:  # the kernels see only its address
            raise BadInput(f"the cache is on {cache.scales.device}, but the model is on {x.device}")
        sizes = _room(slots.keys), _room(slots.held)
        # A graph's buffers are safe to reuse only in the order of one stream, and outside inference mode.
        with graph_lock, torch.cuda.device_of(x), torch.inference_mode(False), torch.no_grad():
            key = (*x.shape, *sizes, cache.paging, torch.cuda.current_stream().cuda_stream)
            graph = (known := self._graphs.pop(key, None)) or _Graph(x, slots, *sizes)
            graph.feed(x, positions, mask, slots)
            if known is None:
                graph.capture(self._forward)
            self._graphs[key] = graph
            if len(self._graphs) > KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            graph.graph.replay()
            backend.note(*graph.backend.kernels_used, "CUDA graph")
            return graph.logits.clone()
