"""Records a module's operations once, so that the core can replay them all in one call."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...arithmetic import PLAIN, Scoring
from ...batch import Batch, Value
from ...dispatch import use_backend
from ...paging import Paging
from ...slots import Slots
from .assembler import Assembler, Op, as_operand, attention_sizes, buffer, encode
from .eager import Native, mask_operand, step_shape

# The buffers that change with each call come first in the table.
TOKENS, POSITIONS, MASK, CACHE, CACHE_SCALES, TABLE, OUTPUT, ARGUMENTS = range(8)
KEPT_TOKENS = 64


@dataclass(eq=False)
class Register:
    """A recorded value. It is ready after stage `stage`."""

    shape: tuple[int] = (0,)
    stage: int = -1
    number: int | None = None  # in the table of buffers


class Recorded(NamedTuple):
    stage: int
    op: Op
    sizes: tuple[int, ...]
    operands: list[Any]


class Recorder(Assembler):
    """The back end that a module sees while it is recorded."""

    def __init__(self, paging: Paging) -> None:
        self.paging = paging
        self.recorded: list[Recorded] = []

    def _record(self, op: Op, sizes: tuple[int, ...], operands: list[Any]) -> int:
        stage = 1 + max(operand.stage for operand in operands if isinstance(operand, Register))
        self.recorded.append(Recorded(stage, op, sizes, operands))
        return stage

    def emit(self, op: Op, sizes: tuple[int, ...], x: Register, width: int, others: list[Any]) -> Register:
        y = Register((width,))
        y.stage = self._record(op, sizes, [x, y, *others])
        return y

    def attend(
        self, q: Register, k: Register, v: Register, batch: Batch, layer: int, head_dim: int, scoring: Scoring = PLAIN
    ) -> Register:
        sizes = attention_sizes(q, k, head_dim, self.paging.home(layer, scoring.window), scoring)
        cache = [Register(number=number) for number in (CACHE, CACHE_SCALES, TABLE)]
        cache[0].stage = self._record(Op.STORE, sizes, [k, v, *cache])
        others = [*cache, batch.mask, as_operand(scoring.cap), as_operand(scoring.sinks)]
        return self.emit(Op.ATTEND, sizes, q, q.shape[-1], others)


def _share_buffers(recorded: list[Recorded]) -> list[int]:
    """Numbers the registers, reusing a buffer after the last stage that reads it. Returns each buffer's width."""
    last_stage = {x: step.stage for step in recorded for x in step.operands if isinstance(x, Register)}
    widths: list[int] = []
    holders: dict[int, list[Register]] = defaultdict(list)  # by width, each buffer's latest register
    for register in sorted(
        (register for register in last_stage if register.number is None), key=lambda register: register.stage
    ):
        alike = holders[register.shape[0]]
        if done := next((holder for holder in alike if last_stage[holder] < register.stage), None):
            alike.remove(done)
            register.number = done.number
        else:
            register.number = ARGUMENTS + len(widths)
            widths.append(register.shape[0])
        alike.append(register)
    return widths


class Program:
    """`forward(tokens, batch)` as one list of instructions, for any batch whose cache has that paging."""

    def __init__(self, forward: Callable[[Value, Batch], Value], token_width: int, paging: Paging) -> None:
        with use_backend(recorder := Recorder(paging)):
            batch = Batch(Register(number=POSITIONS), Register(number=MASK))
            output = forward(Register((token_width,), number=TOKENS), batch)
        output.number, self.width = OUTPUT, output.shape[0]
        recorded = sorted(recorder.recorded, key=lambda step: step.stage)

        strides = -(-np.array(_share_buffers(recorded), dtype=np.int64) // 16) * 64  # whole cache lines, in bytes
        self._scratch = np.stack([strides.cumsum() - strides, strides], 1)  # for one token
        self._token_bytes = int(strides.sum())
        self._weights: list[Any] = []  # kept alive, since the table holds only their addresses
        first_weight = ARGUMENTS + len(strides)

        def number(operand: Any) -> int:
            if operand is None or isinstance(operand, Register):
                return -1 if operand is None else int(operand.number or 0)
            self._weights.append(operand)
            return first_weight + len(self._weights) - 1

        starts = np.diff([step.stage for step in recorded], prepend=0) > 0
        code = [
            encode(step.op, start, step.sizes, [number(operand) for operand in step.operands])
            for step, start in zip(recorded, starts, strict=True)
        ]
        self._kept = threading.local()
        self._code = np.array(code, dtype=np.int64)
        self._table = np.array([(0, 0)] * first_weight + [buffer(x) for x in self._weights], dtype=np.int64)

    def _workspace(self, tokens: int) -> tuple[array, Tensor]:
        """The table of buffers, and the scratch that it points to. A thread keeps a small one for its next step."""
        if getattr(self._kept, "tokens", None) == tokens:
            return self._kept.workspace
        scratch, table = torch.empty(tokens * self._token_bytes, dtype=torch.uint8, device="cpu"), self._table.copy()
        table[ARGUMENTS : ARGUMENTS + len(self._scratch)] = self._scratch * tokens + (scratch.data_ptr(), 0)
        workspace = array("q", table.tobytes()), scratch
        if tokens <= KEPT_TOKENS:
            self._kept.tokens, self._kept.workspace = tokens, workspace
        return workspace

    def __call__(self, native: Native, tokens: Tensor, positions: Tensor, mask: Tensor | None, slots: Slots) -> Tensor:
        # A step's weights have emptied the processor's caches, so each torch call here costs tens of microseconds.
        cache, count = slots.cache, positions.numel()
        output = cache.scales.new_empty(*positions.shape, self.width)
        tokens = as_operand(tokens, torch.float32 if tokens.ndim > positions.ndim else torch.int64)
        positions, mask = as_operand(positions, torch.int64), mask_operand(mask, slots)
        table, _scratch = self._workspace(count)
        arguments = (tokens, positions, mask, cache.integers, cache.scales, slots.table, output)
        table[: 2 * ARGUMENTS] = array("q", [field for x in arguments for field in buffer(x)])
        native.run(self._code, table, step_shape(count, slots))
        return output
