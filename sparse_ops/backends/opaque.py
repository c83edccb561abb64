"""The back end that `torch.compile` sees: custom operators, which it can neither fuse nor rewrite."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.library import custom_op
from torch.utils.weak import WeakIdKeyDictionary

from ..arithmetic import PLAIN, Scoring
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


@custom_op("samebits::indexed", mutates_args=())
def _indexed(
    x: Tensor,
    routes: Tensor,
    bias: Tensor | None,
    experts: int,
    rows: int,
    columns: int,
    tag: int,
    names: str,
    tensors: list[Tensor],
) -> Tensor:
    return ops(x).indexed(x, routes, _matrix(columns, tag, names, tensors), bias, experts).contiguous()


@custom_op("samebits::attend", mutates_args=())
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    starts: Tensor | None,
    head_dim: int,
    window: int | None,
    cap: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    batch, scoring = Batch(None, mask, starts=starts), Scoring(window, cap, sinks)
    return ops(q).attend(q, k, v, batch, 0, head_dim, scoring).contiguous()


@not_compiled
def _attend_cached(q: Tensor, *others: Any) -> Tensor:
    return ops(q).attend(q, *others)


@custom_op("samebits::per_token", mutates_args=())
def _per_token(name: str, width: int, x: Tensor, others: list[Tensor], sizes: list[int]) -> Tensor:
    return getattr(ops(x), name)(x, *others, *sizes).contiguous()


_embed.register_fake(lambda ids, rows, columns, *_: ids.new_empty(*ids.shape, columns, dtype=torch.float32))
_linear.register_fake(lambda x, bias, rows, *_: x.new_empty(*x.shape[:-1], rows))
_rotary.register_fake(lambda positions, speeds, _: speeds.new_empty(*positions.shape, 2 * speeds.shape[0]))
_attend.register_fake(lambda q, *_: q.new_empty(q.shape))
_indexed.register_fake(
    lambda x, routes, bias, experts, rows, *_: x.new_empty(*x.shape[:-1], routes.shape[-1] // 2 * (rows // experts))
)
_per_token.register_fake(lambda name, width, x, *_: x.new_empty(*x.shape[:-1], width))


def _by_name(name: str) -> Any:
    """An operation that keeps its input's shape."""
    return lambda self, x, *others: _per_token(name, x.shape[-1], x, [y for y in others if y is not None], [])


class Opaque:
    def embed(self, ids: Tensor, matrix: Packed) -> Tensor:
        return _embed(ids, *_flattened(matrix))

    def linear(self, x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
        return _linear(x, bias, *_flattened(matrix))

    def rotary(self, positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
        return _rotary(positions, frequencies, amplitude)

    rms_norm, head_norm, gate, add, scale, cap = map(_by_name, ("rms_norm", "head_norm", "gate", "add", "scale", "cap"))

    def rotate(self, x: Tensor, cos_sin: Tensor, head_dim: int | None = None) -> Tensor:
        return _per_token("rotate", x.shape[-1], x, [cos_sin], [] if head_dim is None else [head_dim])

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return _per_token("columns", count, x, [], [first, count])

    def route(self, logits: Tensor, chosen: int, among: int) -> Tensor:
        return _per_token("route", 2 * chosen, logits, [], [chosen, among])

    def indexed(self, x: Tensor, routes: Tensor, matrix: Packed, bias: Tensor | None, experts: int) -> Tensor:
        return _indexed(x, routes, bias, experts, *_flattened(matrix))

    def mix(self, y: Tensor, routes: Tensor) -> Tensor:
        return _per_token("mix", y.shape[-1] // (routes.shape[-1] // 2), y, [routes], [])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer: int, head_dim: int, scoring: Scoring = PLAIN
    ) -> Tensor:
        if batch.slots is not None:
            return _attend_cached(q, k, v, batch, layer, head_dim, scoring)
        return _attend(q, k, v, batch.mask, batch.starts, head_dim, scoring.window, scoring.cap, scoring.sinks)


OPAQUE = Opaque()
