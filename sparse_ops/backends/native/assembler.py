"""Each operation as an instruction of the native core (csrc/program.h; decoder/check.cpp there reads the operands)."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...arithmetic import Scoring
from ...batch import Value
from ...errors import BadInput
from ...formats.packed import Packed, slack, with_slack
from ...paging import Home

Op = IntEnum(
    "Op",
    "EMBED LINEAR RMS_NORM ROTARY ROTATE STORE ATTEND GATE ADD SCALE CAP COLUMNS ROUTE INDEXED MIX MEASURE "
    "PRODUCT TOTAL EVALUATE",
    start=0,
)
SIZES, OPERANDS = 10, 10
MATRIX_SIZES, MATRIX_OPERANDS = 7, 6  # the most that a format has


class Padded(NamedTuple):
    """A tensor, and so many elements of its storage before and after it."""

    tensor: Tensor
    before: int
    after: int


def buffer(tensor: Any) -> tuple[int, int]:
    """The address and the length in bytes of a tensor, a `Padded` one, an array, or None."""
    if tensor is None:
        return 0, 0
    if type(tensor) is array:
        return tensor.buffer_info()[0], len(tensor) * tensor.itemsize
    if type(tensor) is Padded:  # by way of its storage, since the `data_ptr` of an empty tensor is 0
        values, size = tensor.tensor, tensor.tensor.itemsize
        first = values.untyped_storage().data_ptr() + int(values.storage_offset()) * size
        return first - tensor.before * size, buffer(values)[1] + (tensor.before + tensor.after) * size
    assert tensor.is_contiguous()
    if not tensor.is_cpu:
        raise BadInput(f"the native kernels run on the CPU, but a tensor is on {tensor.device}")
    return tensor.data_ptr(), tensor.nbytes


def encode(op: Op, starts_stage: bool, sizes: tuple[int, ...], numbers: Sequence[int]) -> list[int]:
    return [op, starts_stage, *sizes, *[0] * (SIZES - len(sizes)), *numbers, *[-1] * (OPERANDS - len(numbers))]


@lru_cache(maxsize=4096)
def lone_instruction(op: Op, sizes: tuple[int, ...], operands: int) -> array:
    """A whole program, whose operands are the first buffers."""
    return array("q", encode(op, False, sizes, range(operands)))


def as_operand(x: Value, dtype: torch.dtype = torch.float32) -> Value:
    if not isinstance(x, Tensor) or (x.dtype == dtype and x.is_contiguous()):
        return x
    return x.to(dtype).contiguous()


def matrix_operands(m: Packed) -> list[Any]:
    def operand(name: str) -> Any:
        x = m.tensors[name]
        return Padded(with_slack(x, m.columns), *slack(m.columns)) if name in m.STREAMED else x.contiguous()

    return [as_operand(m.scales), *map(operand, ("values", *m.OPERANDS))]


def attention_sizes(q: Value, k: Value, head_dim: int, home: Home, scoring: Scoring) -> tuple[int, ...]:
    """Of both STORE and ATTEND."""
    return head_dim, k.shape[-1] // head_dim, home.row, home.group, q.shape[-1] // head_dim, scoring.window or 0


class Assembler(ABC):
    """A back end but for attention, whose cache is a tensor to one subclass and a placeholder to the other."""

    @abstractmethod
    def emit(self, op: Op, sizes: tuple[int, ...], x: Value, width: int, others: list[Any]) -> Value:
        """Issues an instruction whose operands are x, a new output with `width` floats a token, and `others`."""

    def embed(self, ids: Value, matrix: Packed) -> Value:
        sizes, others = matrix.sizes, [None, *matrix_operands(matrix)]
        return self.emit(Op.EMBED, sizes, as_operand(ids, torch.int64), matrix.columns, others)

    def linear(self, x: Value, matrix: Packed, bias: Tensor | None) -> Value:
        sizes, others = matrix.sizes, [as_operand(bias), *matrix_operands(matrix)]
        return self.emit(Op.LINEAR, sizes, as_operand(x), matrix.rows, others)

    def indexed(self, x: Value, routes: Value, matrix: Packed, bias: Tensor | None, experts: int) -> Value:
        chosen, stored = routes.shape[-1] // 2, matrix_operands(matrix)
        sizes = (*matrix.sizes, *[0] * (MATRIX_SIZES - len(matrix.sizes)), experts, chosen, x.shape[-1])
        others = [as_operand(bias), *stored, *[None] * (MATRIX_OPERANDS - len(stored)), as_operand(routes)]
        return self.emit(Op.INDEXED, sizes, as_operand(x), chosen * (matrix.rows // experts), others)

    def route(self, logits: Value, chosen: int, among: int) -> Value:
        return self.emit(Op.ROUTE, (logits.shape[-1], chosen, among), as_operand(logits), 2 * chosen, [])

    def mix(self, y: Value, routes: Value) -> Value:
        chosen = routes.shape[-1] // 2
        return self.emit(Op.MIX, (y.shape[-1], chosen), as_operand(y), y.shape[-1] // chosen, [as_operand(routes)])

    def columns(self, x: Value, first: int, count: int) -> Value:
        return self.emit(Op.COLUMNS, (x.shape[-1], first, count), as_operand(x), count, [])

    def rotary(self, positions: Value, frequencies: Tensor, amplitude: Tensor) -> Value:
        head_dim, others = 2 * len(frequencies), [as_operand(frequencies), as_operand(amplitude)]
        return self.emit(Op.ROTARY, (head_dim,), as_operand(positions, torch.int64), head_dim, others)

    def _elementwise(self, op: Op, x: Value, *others: Value, head_dim: int | None = None) -> Value:
        sizes = (x.shape[-1], others[0].shape[-1], head_dim or others[0].shape[-1])
        return self.emit(op, sizes, as_operand(x), x.shape[-1], [as_operand(other) for other in others])

    def rms_norm(self, x: Value, weight: Tensor, eps: Tensor) -> Value:
        return self._elementwise(Op.RMS_NORM, x, weight, eps)

    head_norm = rms_norm  # the instruction takes each run of x that is as long as the weight

    def rotate(self, x: Value, cos_sin: Value, head_dim: int | None = None) -> Value:
        return self._elementwise(Op.ROTATE, x, cos_sin, head_dim=head_dim)

    def gate(self, x: Value, up: Value, curve: Tensor | None = None) -> Value:
        return self._elementwise(Op.GATE, x, up, curve)

    def scale(self, x: Value, factor: Tensor) -> Value:
        return self._elementwise(Op.SCALE, x, factor)

    def cap(self, x: Value, limit: Tensor) -> Value:
        return self._elementwise(Op.CAP, x, limit)

    def add(self, a: Value, b: Value) -> Value:
        return self._elementwise(Op.ADD, a, b)
