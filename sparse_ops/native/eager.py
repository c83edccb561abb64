"""The native back end that runs each operation as it is called."""

import os
from array import array
from functools import cache as memoise
from typing import Any

import torch
from torch import Tensor

from ..cache import KVCache
from ..errors import BadInput
from . import _core  # type: ignore[attr-defined]
from .assembler import Assembler, Op, as_operand, buffer, encode

Shape = tuple[int, int, int, int]  # batch, length, cached tokens, the cache's capacity
PRODUCT_KERNELS = ("sparse rows", "sparse tiles", "dense rows", "dense tiles")  # `Used` in program.h


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return list(_core.instruction_sets().split())


class Native(Assembler):
    """Our CPU kernels for one instruction set: by default `SAMEBITS_ISA`, or else the fastest."""

    def __init__(self, isa: str | None = None) -> None:
        present = instruction_sets()
        self.isa = isa or os.environ.get("SAMEBITS_ISA") or present[0]
        if self.isa not in present:
            raise BadInput(f"this processor cannot run the instruction set '{self.isa}'; it has {', '.join(present)}")
        self._used = 0

    @property
    def kernels_used(self) -> list[str]:
        """As the core reported them."""
        return [name for bit, name in enumerate(PRODUCT_KERNELS) if self._used >> bit & 1]

    def run(self, code: Any, buffers: Any, shape: Shape) -> None:
        """Both tables are int64 arrays."""
        self._used |= _core.run(self.isa, torch.get_num_threads(), code, buffers, shape)

    def _run_one(self, op: Op, sizes: tuple[int, ...], operands: list[Any], shape: Shape) -> None:
        numbers = [-1 if operand is None else place for place, operand in enumerate(operands)]
        buffers = [field for operand in operands for field in ((0, 0) if operand is None else buffer(operand))]
        self.run(array("q", encode(op, False, sizes, numbers)), array("q", buffers), shape)

    def emit(self, op: Op, sizes: tuple[int, ...], x: Tensor, width: int, others: list[Any]) -> Tensor:
        leading = x.shape[:-1] if x.is_floating_point() else x.shape
        y = x.new_empty(*leading, width, dtype=torch.float32)
        if tokens := leading.numel():
            self._run_one(op, sizes, [x, y, *others], (1, tokens, 0, 0))
        return y

    def _store(self, k: Tensor, v: Tensor, cache: KVCache, layer: int) -> None:
        operands = [as_operand(k), as_operand(v), cache.integers, cache.scales]
        shape = (cache.batch, k.shape[1], cache.length, cache.capacity)
        self._run_one(Op.STORE, (cache.head_dim, cache.kv_heads, layer), operands, shape)

    def _attend(self, q: Tensor, mask: Tensor, cache: KVCache, layer: int) -> Tensor:
        y = q.new_empty(q.shape, dtype=torch.float32)
        sizes = (cache.head_dim, cache.kv_heads, layer, q.shape[2] // cache.head_dim)
        operands = [as_operand(q), y, cache.integers, cache.scales, as_operand(mask, torch.int64)]
        self._run_one(Op.ATTEND, sizes, operands, (cache.batch, q.shape[1], mask.shape[1] - q.shape[1], cache.capacity))
        return y

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, head_dim: int) -> Tensor:
        cache = KVCache(1, k.shape[2] // head_dim, head_dim, q.device)
        cache.reserve(*k.shape[:2])
        return self.attend_cached(q, k, v, mask, cache, 0)

    def attend_cached(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cache: KVCache, layer: int) -> Tensor:
        self._store(k, v, cache, layer)
        return self._attend(q, mask, cache, layer)


@memoise
def default() -> Native:
    return Native()
