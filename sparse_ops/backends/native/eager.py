"""The native back end that runs each operation as it is called."""

import os
from array import array
from typing import Any

import torch
from torch import Tensor

from ...arithmetic import PLAIN, Scoring
from ...batch import Batch
from ...errors import BadInput
from ...slots import Slots
from . import _core  # type: ignore[attr-defined]
from .assembler import Assembler, Op, as_operand, attention_sizes, buffer, lone_instruction

Shape = tuple[int, int, int, int, int]  # as in csrc/program.h
PRODUCT_KERNELS = (
    "sparse rows",
    "sparse tiles",
    "dense rows",
    "dense tiles",
    "byte rows",
    "byte panels",
    "grouped rows",
    "grouped tiles",
)  # `Used` in program.h

_core.use_threads_of(os.fsencode(torch._C.__file__))
# Those threads do not survive a fork, and torch's own operations would wait for them for ever.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def instruction_sets() -> list[str]:
    """Those that this processor can run, fastest first."""
    return list(_core.instruction_sets().split())


def step_shape(tokens: int, slots: Slots) -> Shape:
    return tokens, len(slots.spans), slots.keys, slots.held, slots.cache.capacity


def mask_operand(mask: Tensor | None, slots: Slots) -> Tensor | None:
    if mask is None:
        return None
    return as_operand(mask if mask.shape[1] == slots.keys else mask[:, : slots.keys], torch.int64)


class Native(Assembler):
    """Our CPU kernels for one instruction set: by default `SAMEBITS_ISA`, or else the fastest."""

    def __init__(self, isa: str | None = None) -> None:
        present = instruction_sets()
        self.isa = isa or os.environ.get("SAMEBITS_ISA") or present[0]
        if self.isa not in present:
            named = "the instruction set" if isa else "SAMEBITS_ISA"
            raise BadInput(f"{named} is '{self.isa}', but this processor's are {', '.join(present)}")
        self._used = 0

    @property
    def kernels_used(self) -> list[str]:
        """As the core reported them."""
        return [name for bit, name in enumerate(PRODUCT_KERNELS) if self._used >> bit & 1]

    def describe(self, device: str) -> str:
        return f"{self.isa} ×{torch.get_num_threads()}: {', '.join(self.kernels_used)}".removesuffix(": ")

    def run(self, code: Any, buffers: Any, shape: Shape) -> None:
        """Both tables are int64 arrays."""
        self._used |= _core.run(self.isa, torch.get_num_threads(), code, buffers, shape)

    def _run_one(self, op: Op, sizes: tuple[int, ...], operands: list[Any], shape: Shape) -> None:
        buffers = array("q", [field for operand in operands for field in buffer(operand)])
        self.run(lone_instruction(op, sizes, len(operands)), buffers, shape)

    def emit(self, op: Op, sizes: tuple[int, ...], x: Tensor, width: int, others: list[Any]) -> Tensor:
        leading = x.shape[:-1] if x.is_floating_point() else x.shape
        y = x.new_empty(*leading, width, dtype=torch.float32)
        if tokens := leading.numel():
            self._run_one(op, sizes, [x, y, *others], (tokens, 0, 0, 0, 0))
        return y

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer: int, head_dim: int, scoring: Scoring = PLAIN
    ) -> Tensor:
        stored, asked, home = batch.place(q, k, layer, head_dim, scoring.window)
        cache, y = stored.cache, q.new_empty(q.shape, dtype=torch.float32)
        cache.check_heads(k.shape[2] // head_dim, head_dim)
        sizes = attention_sizes(q, k, head_dim, home, scoring)
        operands = [as_operand(k), as_operand(v), cache.integers, cache.scales, stored.table]
        self._run_one(Op.STORE, sizes, operands, step_shape(k.shape[0] * k.shape[1], stored))
        operands = [as_operand(q), y, cache.integers, cache.scales, asked.table, mask_operand(batch.mask, asked)]
        operands += map(as_operand, (scoring.cap, scoring.sinks))
        self._run_one(Op.ATTEND, sizes, operands, step_shape(q.shape[0] * q.shape[1], asked))
        return y
