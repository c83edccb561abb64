"""A decoding step as a CUDA graph: one launch instead of hundreds from Python."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...batch import Batch
from ...cache import HEADER, Slots, pages_for
from ...dispatch import use_backend
from ...errors import BadInput
from .attention import DeviceSlots, device_table
from .capture import capturing, graph_lock
from .eager import Triton

Forward = Callable[[Tensor, Batch], Tensor]  # embeddings to logits
FEWEST_KEYS = 1024
KEPT_GRAPHS = 8


class _Graph:
    """For one shape of input, and up to `keys` keys."""

    def __init__(self, x: Tensor, slots: Slots, keys: int) -> None:
        self.x = x.new_empty(x.shape)
        self.positions = x.new_empty(x.shape[:2], dtype=torch.int64)
        self.mask = x.new_zeros(len(x), keys, dtype=torch.int64)
        self.slots = DeviceSlots.of(slots.cache, self.mask.new_zeros(len(x), HEADER + pages_for(keys)))
        self.batch = Batch(self.positions, self.mask, self.slots)  # type: ignore[arg-type]
        self.backend, self.graph = Triton(), torch.cuda.CUDAGraph()

    def feed(self, x: Tensor, positions: Tensor, mask: Tensor | None, slots: Slots) -> None:
        self.x.copy_(x)
        self.positions.copy_(positions)
        self.mask[:, : slots.keys] = 1 if mask is None else mask if mask.dtype == torch.int64 else mask.bool()
        self.slots.pointed_at(slots.cache).table[:, : HEADER + pages_for(slots.keys)] = device_table(slots)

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
        self._graphs: dict[tuple[int, ...], _Graph] = {}

    def __call__(self, backend: Triton, x: Tensor, positions: Tensor, mask: Tensor | None, slots: Slots) -> Tensor:
        """Each sequence adds one token."""
        if (cache := slots.cache).scales.device != x.device:  # the kernels see only its address
            raise BadInput(f"the cache is on {cache.scales.device}, but the model is on {x.device}")
        keys = FEWEST_KEYS
        while keys < slots.keys:
            keys *= 4
        # A graph's buffers are safe to reuse only in the order of one stream, and outside inference mode.
        with graph_lock, torch.cuda.device_of(x), torch.inference_mode(False), torch.no_grad():
            key = (*x.shape, keys, torch.cuda.current_stream().cuda_stream)
            graph = (known := self._graphs.pop(key, None)) or _Graph(x, slots, keys)
            graph.feed(x, positions, mask, slots)
            if known is None:
                graph.capture(self._forward)
            self._graphs[key] = graph
            if len(self._graphs) > KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            graph.graph.replay()
            backend.note(*graph.backend.kernels_used, "CUDA graph")
            return graph.logits.clone()
