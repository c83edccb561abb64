"""The back end that `torch.compile` sees: custom operators, which it can neither fuse nor rewrite."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from .backend import ops
from .gpu.runs import Runs
from .matrix import check_ids, up_to_date
from .packed import Packed


@custom_op("samebits::embed", mutates_args=())
def _embed(ids: Tensor, values: Tensor, scales: Tensor, multipliers: Tensor | None) -> Tensor:
    matrix = up_to_date(Packed(values.shape[1], values, scales, multipliers=multipliers))
    check_ids(ids, matrix.rows)
    return ops(ids).embed(ids, matrix).contiguous()


@custom_op("samebits::linear", mutates_args=())
def _linear(
    x: Tensor,
    values: Tensor,
    scales: Tensor,
    mask: Tensor | None,
    row_offsets: Tensor | None,
    multipliers: Tensor | None,
    runs: list[Tensor],
    bias: Tensor | None,
) -> Tensor:
    matrix = Packed(x.shape[-1], values, scales, mask, row_offsets, multipliers, Runs(*runs) if runs else None)
    return ops(x).linear(x, up_to_date(matrix), bias).contiguous()


@custom_op("samebits::rotary", mutates_args=())
def _rotary(positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
    return ops(positions).rotary(positions, frequencies, amplitude).contiguous()


@custom_op("samebits::attend", mutates_args=())
def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, head_dim: int) -> Tensor:
    return ops(q).attend(q, k, v, mask, head_dim).contiguous()


@custom_op("samebits::elementwise", mutates_args=())
def _elementwise(name: str, x: Tensor, others: list[Tensor]) -> Tensor:
    return getattr(ops(x), name)(x, *others).contiguous()


_embed.register_fake(lambda ids, values, scales, _: scales.new_empty(*ids.shape, values.shape[1]))
_linear.register_fake(lambda x, values, scales, *_: x.new_empty(*x.shape[:-1], scales.shape[0]))
_rotary.register_fake(lambda positions, waves, _: waves.new_empty(*positions.shape, 2 * waves.shape[0]))
_attend.register_fake(lambda q, *_: q.new_empty(q.shape))
_elementwise.register_fake(lambda _, x, others: x.new_empty(x.shape))


class Opaque:
    def embed(self, ids: Tensor, matrix: Packed) -> Tensor:
        return _embed(ids, matrix.values, matrix.scales, matrix.multipliers)

    def linear(self, x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
        stored = (matrix.values, matrix.scales, matrix.mask, matrix.row_offsets, matrix.multipliers)
        return _linear(x, *stored, [] if matrix.runs is None else list(matrix.runs), bias)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
        return _elementwise("rms_norm", x, [weight, eps])

    def head_norm(self, x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
        return _elementwise("head_norm", x, [weight, eps])

    def rotary(self, positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
        return _rotary(positions, frequencies, amplitude)

    def rotate(self, x: Tensor, waves: Tensor) -> Tensor:
        return _elementwise("rotate", x, [waves])

    def gate(self, x: Tensor, up: Tensor) -> Tensor:
        return _elementwise("gate", x, [up])

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return _elementwise("add", a, [b])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, head_dim: int) -> Tensor:
        return _attend(q, k, v, mask, head_dim)

    @torch.compiler.disable
    def attend_cached(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cache: Any, layer: int) -> Tensor:
        return ops(q).attend_cached(q, k, v, mask, cache, layer)


OPAQUE = Opaque()
