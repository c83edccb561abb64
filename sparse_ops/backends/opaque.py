"""The back end that `torch.compile` sees: custom operators, which it can neither fuse nor rewrite."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.library import custom_op
from torch.utils.weak import WeakIdKeyDictionary

from ..batch import Batch
from ..formats import FORMATS, Packed
from ..formats.packed import check_ids
from .table import eager_ops as ops

# From a matrix's values to a weak reference to its module. Compiled code cannot look for edits, so an operator asks.
OWNERS = WeakIdKeyDictionary()
F = TypeVar("F", bound=Callable[..., Any])


def not_compiled(function: F) -> F:
    """`torch.compiler.disable` without its import of the compiler, which takes as long as torch's own."""
    disabled = torch._disable_dynamo(function)
    return cast(
        F, lambda *args, **options: (disabled if "torch._dynamo" in sys.modules else function)(*args, **options)
    )


def _flattened(matrix: Packed) -> tuple[int, int, int, str, list[Tensor]]:
    return matrix.rows, matrix.columns, matrix.TAG, " ".join(matrix.tensors), list(matrix.tensors.values())


def _matrix(columns: int, tag: int, names: str, tensors: list[Tensor]) -> Packed:
    matrix = FORMATS[tag](columns, dict(zip(names.split(), tensors, strict=True)))
    owner = OWNERS.get(matrix.values, lambda: None)()
    return matrix if owner is None else owner.packed


@custom_op("samebits::embed", mutates_args=())
def _embed(ids: Tensor, rows: int, columns: int, tag: int, names: str, tensors: list[Tensor]) -> Tensor:
    check_ids(ids, rows)
    return ops(ids).embed(ids, _matrix(columns, tag, names, tensors)).contiguous()


@custom_op("samebits::linear", mutates_args=())
def _linear(
    x: Tensor, bias: Tensor | None, rows: int, columns: int, tag: int, names: str, tensors: list[Tensor]
) -> Tensor:
    return ops(x).linear(x, _matrix(columns, tag, names, tensors), bias).contiguous()


@custom_op("samebits::rotary", mutates_args=())
def _rotary(positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
    return ops(positions).rotary(positions, frequencies, amplitude).contiguous()


@custom_op("samebits::attend", mutates_args=())
def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, starts: Tensor | None, head_dim: int) -> Tensor:
    return ops(q).attend(q, k, v, Batch(None, mask, starts=starts), 0, head_dim).contiguous()


@not_compiled
def _attend_cached(q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer: int, head_dim: int) -> Tensor:
    return ops(q).attend(q, k, v, batch, layer, head_dim)


@custom_op("samebits::elementwise", mutates_args=())
def _elementwise(name: str, x: Tensor, others: list[Tensor]) -> Tensor:
    return getattr(ops(x), name)(x, *others).contiguous()


_embed.register_fake(lambda ids, rows, columns, *_: ids.new_empty(*ids.shape, columns, dtype=torch.float32))
_linear.register_fake(lambda x, bias, rows, *_: x.new_empty(*x.shape[:-1], rows))
_rotary.register_fake(lambda positions, speeds, _: speeds.new_empty(*positions.shape, 2 * speeds.shape[0]))
_attend.register_fake(lambda q, *_: q.new_empty(q.shape))
_elementwise.register_fake(lambda _, x, others: x.new_empty(x.shape))


def _by_name(name: str) -> Any:
    return lambda self, x, *others: _elementwise(name, x, list(others))


class Opaque:
    def embed(self, ids: Tensor, matrix: Packed) -> Tensor:
        return _embed(ids, *_flattened(matrix))

    def linear(self, x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
        return _linear(x, bias, *_flattened(matrix))

    def rotary(self, positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
        return _rotary(positions, frequencies, amplitude)

    rms_norm, head_norm, rotate, gate, add = map(_by_name, ("rms_norm", "head_norm", "rotate", "gate", "add"))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer: int, head_dim: int) -> Tensor:
        if batch.slots is not None:
            return _attend_cached(q, k, v, batch, layer, head_dim)
        return _attend(q, k, v, batch.mask, batch.starts, head_dim)


OPAQUE = Opaque()
