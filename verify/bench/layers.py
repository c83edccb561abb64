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
from ...sparse_ops.modules import Linear
from .timing import OURS, Timing, clock, rotation_bytes, take_turns, with_speedup

DENSE = {"torch float32": torch.float32, "torch float16": torch.float16, "torch bfloat16": torch.bfloat16}
TURN_SECONDS = 0.1


class Contestant:
    """Copies of one weight, used in rotation."""

    def __init__(self, weight: Any, size: int, apply: Callable[[Any, Tensor], Tensor], dtype: torch.dtype) -> None:
        self.size, self.apply, self.dtype = size, apply, dtype
        count = min(-(-rotation_bytes() // size), 2048) + 1
        self.copies = itertools.cycle([copy.deepcopy(weight) for _ in range(count)])

    def measure(self, x: Tensor) -> float:
        x = x.to(self.dtype)
        seconds: list[float] = []
        while sum(seconds) < TURN_SECONDS:
            seconds.append(clock(partial(self.apply, next(self.copies), x)))
        return statistics.median(seconds)


def _csr_product(factors: list[Tensor], x: Tensor) -> Tensor:
    y = x[0] if len(x) == 1 else x.T.contiguous()
    for factor in factors:
        y = factor @ y
    return y


def _csr(layer: Linear) -> Contestant:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse")
        wide = [matrix.to_csr() for matrix in layer.matrices()]
        parts = [(x.crow_indices().int(), x.col_indices().int(), x.values()) for x in wide]  # MKL's own index type
        factors = [torch.sparse_csr_tensor(*part, x.shape) for part, x in zip(parts, wide, strict=True)]

    class Factors(list[Tensor]):
        def __deepcopy__(self, memo: Any) -> list[Tensor]:  # torch cannot deep-copy a CSR tensor
            return [factor.clone() for factor in self]

    return Contestant(Factors(factors), sum(x.nbytes for part in parts for x in part), _csr_product, torch.float32)


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(x.nbytes for x in (*module.parameters(), *module.buffers()))


@torch.no_grad()
def time_layers(layers: Mapping[str, Linear], token_counts: Sequence[int], rounds: int) -> Iterator[Timing]:
    for work, layer in layers.items():
        contestants = {OURS: Contestant(layer, weight_bytes(layer), lambda ours, x: ours(x), torch.float32)}
        weight = layer.to_dense()
        for name, dtype in DENSE.items():
            size = weight.numel() * dtype.itemsize
            contestants[name] = Contestant(weight.to(dtype), size, lambda w, x: torch.nn.functional.linear(x, w), dtype)
        if len(layer.matrices()) > 1:
            contestants["torch sparse CSR"] = _csr(layer)
        for tokens in token_counts:
            x = seeded.uniform((tokens, layer.n), "x")
            seconds = take_turns({name: partial(one.measure, x) for name, one in contestants.items()}, rounds)
            ours, *peers = (Timing(work, tokens, name, seconds[name], one.size) for name, one in contestants.items())
            yield with_speedup(ours, [peer for peer in peers if peer.runner in DENSE])
            yield from peers
