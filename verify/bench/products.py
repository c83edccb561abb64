"""One layer against torch's dense and sparse products, with every weight coming from memory."""

import copy
import itertools
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...sparse_ops import seeded
from ...sparse_ops.formats import Sparse16
from ...sparse_ops.model.matrix import Matrix
from ...sparse_ops.model.modules import Linear
from .timing import OURS, Timing, clock, gpu_clock, rotation_bytes, take_turns, with_speedup

DENSE = {"torch float32": torch.float32, "torch float16": torch.float16, "torch bfloat16": torch.bfloat16}
GPU_DENSE = {"cuBLAS float16": torch.float16}
TURN_SECONDS = 0.1
GPU_CALLS = 40  # at least, in one graph


class Contestant:
    """Copies of one weight, used in rotation."""

    def __init__(self, weight: Any, size: int, apply: Callable[[Any, Tensor], Tensor], like: Tensor) -> None:
        """`like` has the type and device that `apply` takes."""
        self.size, self.apply, self.like = size, apply, like
        count = min(-(-rotation_bytes(like.device) // size), 2048) + 1
        self.copies = [copy.deepcopy(weight) for _ in range(count)]

    def timer(self, x: Tensor) -> Callable[[], float]:
        x = x.to(self.like)
        calls = [partial(self.apply, weight, x) for weight in self.copies]
        if self.like.is_cuda:
            return gpu_clock(calls * -(-GPU_CALLS // len(calls)))
        rotation = itertools.cycle(calls)

        def measure() -> float:
            seconds: list[float] = []
            while sum(seconds) < TURN_SECONDS:
                seconds.append(clock(next(rotation)))
            return statistics.median(seconds)

        return measure


def _csr_product(factors: list[Tensor], x: Tensor) -> Tensor:
    y = x[0] if len(x) == 1 else x.T.contiguous()
    for factor in factors:
        y = factor @ y
    return y


def _csr(layer: Linear) -> Contestant:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        wide = [matrix.to_csr() for matrix in layer.matrices()]
        dtype = torch.float16 if wide[0].is_cuda else torch.float32  # the fastest that each has
        parts = [(x.crow_indices().int(), x.col_indices().int(), x.values().to(dtype)) for x in wide]
        factors = [torch.sparse_csr_tensor(*part, x.shape) for part, x in zip(parts, wide, strict=True)]

    class Factors(list[Tensor]):
        def __deepcopy__(self, memo: Any) -> list[Tensor]:  # torch cannot deep-copy a CSR tensor
            return [factor.clone() for factor in self]

    return Contestant(Factors(factors), sum(x.nbytes for part in parts for x in part), _csr_product, parts[0][2])


def weight_bytes(module: torch.nn.Module) -> int:
    """What one token reads."""
    tensors = {*module.parameters(), *module.buffers()}
    for matrix in module.modules():
        if isinstance(matrix, Matrix) and matrix.device.type == "cuda" and isinstance(matrix.packed, Sparse16):
            runs = matrix.packed.runs
            tensors = tensors - {*matrix.buffers()} | {matrix.scales, runs.values, runs.steps, runs.starts}
    return sum(x.nbytes for x in tensors)


@torch.no_grad()
def time_layers(
    layers: Mapping[str, Linear], token_counts: Sequence[int], rounds: int, device: torch.device
) -> Iterator[Timing]:
    dense = GPU_DENSE if device.type == "cuda" else DENSE
    for work, layer in layers.items():
        weight = layer.to(device).to_dense()
        contestants = {OURS: Contestant(layer, weight_bytes(layer), lambda ours, x: ours(x), weight)}
        for name, dtype in dense.items():
            cast = weight.to(dtype)
            contestants[name] = Contestant(cast, cast.nbytes, lambda w, x: torch.nn.functional.linear(x, w), cast)
        if len(layer.matrices()) > 1:
            contestants["torch sparse CSR"] = _csr(layer)
        for tokens in token_counts:
            x = seeded.uniform((tokens, layer.n), "x")
            seconds = take_turns({name: one.timer(x) for name, one in contestants.items()}, rounds)
            ours, *peers = (Timing(work, tokens, name, seconds[name], one.size) for name, one in contestants.items())
            yield with_speedup(ours, [peer for peer in peers if peer.runner in dense])
            yield from peers
