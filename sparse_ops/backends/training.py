"""The back end that makes the decoder differentiable, with the non-zeros of its sparse factors as parameters."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import formats
from ..arithmetic import PLAIN, Scoring, visible_keys
from ..batch import Batch
from ..errors import BadInput
from ..formats.packed import Packed
from ..formats.sparse import Sparse16, SparseFp8
from ..general import functions, kernels, layers
from ..general import operations as exact
from ..general.randomness import dropout
from . import ops
from .reference import Reference

NO_EXPERTS = "a mixture of experts cannot be fine-tuned; fine-tune the base model, and compress it again"


@dataclass(frozen=True)
class Tracked:
    """An activation. The modules cut a plain tensor off from its gradient, but pass anything else on."""

    x: Tensor


def _spread(values: Tensor, places: Tensor, shape: tuple[int, int]) -> Tensor:
    return values.new_zeros(math.prod(shape)).scatter_(0, places, values).view(shape)


# The dense matrix is made again for the backward pass, which is cheaper than keeping every one.
_sparse_product = exact.differentiable(
    lambda x, values, *pattern: kernels.product(x, _spread(values, *pattern).T),
    lambda gradient, x, values, *pattern: kernels.product(gradient, _spread(values, *pattern)),
    lambda gradient, x, values, places, _: kernels.product(gradient.T, x).flatten().gather(0, places),
)


class Factor:
    """A sparse matrix whose non-zeros are float32 while they are trained."""

    def __init__(self, matrix: Sparse16, device: torch.device) -> None:
        self.matrix, self.shape, places = (
            matrix,
            (matrix.rows, matrix.columns),
            matrix.pattern().flatten().nonzero()[:, 0],
        )
        self.values, self.places = nn.Parameter(matrix.floats().flatten()[places].to(device)), places.to(device)

    def packed(self) -> Packed:
        """Quantised again, with the same mask: a value that would round to 0 takes the smallest step instead."""
        values, places = self.values.detach().cpu(), self.places.cpu()
        dense = dict(formats.quantise(_spread(values, places, self.shape), False, self.matrix.BITS).tensors)
        integers = dense["values"].flatten()[places]
        integers = torch.where(integers == 0, torch.where(values < 0, -1, 1).to(integers.dtype), integers)
        return self.matrix.checked(self.shape[1], dense | {"values": integers, "mask": self.matrix.tensors["mask"]})


class Training:
    """Each operation in the general arithmetic. The model stays on the CPU, and this computes on `device`."""

    def __init__(self, matrices: Iterable[tuple[str, Packed]], device: torch.device) -> None:
        self.device, self.beneath = device, ops(torch.empty(0, device="cpu"))
        self.factors: dict[str, Factor] = {}
        self._weights: dict[int, Factor | Tensor] = {}
        for name, matrix in matrices:
            if isinstance(matrix, Sparse16) and not isinstance(matrix, SparseFp8):  # whose codes are kept
                self.factors[name] = Factor(matrix, device)
            self._weights[matrix.scales.data_ptr()] = self.factors.get(name) or matrix.floats().to(device)
        self.use_dropout(0.0, "")

    def use_dropout(self, p: float, seed: str) -> None:
        """On attention's probabilities, from now on."""
        self._dropout, self._seeds = p, (f"{seed}/{count}" for count in itertools.count())

    def embed(self, ids: Tensor, matrix: Packed) -> Tracked:
        return Tracked(matrix.floats(ids).to(self.device))

    def linear(self, x: Tracked, matrix: Packed, bias: Tensor | None) -> Tracked:
        weight, rows = self._weights[matrix.scales.data_ptr()], x.x.flatten(0, -2)
        if isinstance(weight, Factor):
            y = _sparse_product(rows, weight.values, weight.places, weight.shape)
        else:
            y = exact.matmul(rows, weight.T)
        return Tracked((y if bias is None else y + bias.to(self.device)).unflatten(0, x.x.shape[:-1]))

    def rms_norm(self, x: Tracked, weight: Tensor, eps: Tensor) -> Tracked:
        heads = x.x.unflatten(-1, (-1, len(weight)))
        return Tracked(layers.rms_norm(heads, [-1], weight.to(self.device), float(eps)).flatten(-2))

    head_norm = rms_norm

    def rotary(self, positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
        return Reference().rotary(positions, frequencies, amplitude).to(self.device)

    def rotate(self, x: Tracked, cos_sin: Tensor, head_dim: int | None = None) -> Tracked:
        turned = cos_sin.shape[-1]
        heads = x.x.unflatten(-1, (-1, head_dim or turned))
        halves = layers.rotate(*heads[..., :turned].chunk(2, -1), *cos_sin.unsqueeze(-2).chunk(2, -1))
        return Tracked(torch.cat([*halves, *[heads[..., turned:]] * (heads.shape[-1] > turned)], -1).flatten(-2))

    def gate(self, x: Tracked, up: Tracked, curve: Tensor | None = None) -> Tracked:
        if curve is None:
            return Tracked(exact.apply(x.x, functions.silu) * up.x)
        slope, cubic, limit, shift = curve.tolist()
        cut = x.x.clamp(max=limit)
        chance = exact.apply((cut * cut * cubic + slope) * cut, functions.sigmoid)
        return Tracked(cut * chance * (up.x.clamp(-limit, limit) + shift))

    def add(self, a: Tracked, b: Tracked) -> Tracked:
        return Tracked(a.x + b.x)

    def scale(self, x: Tracked, factor: Tensor) -> Tracked:
        return Tracked(x.x * float(factor))

    def cap(self, x: Tracked, limit: Tensor) -> Tracked:
        return Tracked(exact.apply(x.x * (1 / float(limit)), functions.tanh) * float(limit))

    def columns(self, x: Tracked, first: int, count: int) -> Tracked:
        return Tracked(x.x[..., first : first + count])

    def _refuse(self, *_: Any) -> Tracked:
        raise BadInput(NO_EXPERTS)

    route = indexed = mix = _refuse

    def attend(
        self, q: Tracked, k: Tracked, v: Tracked, batch: Batch, layer: int, head_dim: int, scoring: Scoring = PLAIN
    ) -> Tracked:
        if (batch.mask, batch.slots, batch.starts) != (None, None, None):
            raise BadInput("a model is trained on whole rows, with no padding or cache")
        if scoring.sinks is not None:  # which only such models have
            raise BadInput(NO_EXPERTS)
        queries, keys, values = (x.x.unflatten(2, (-1, head_dim)).transpose(1, 2) for x in (q, k, v))
        visible = visible_keys(keys.new_ones(keys.shape[2], dtype=torch.bool), queries.shape[2], scoring.window)
        scores = layers.grouped_matmul(queries * (1 / math.sqrt(head_dim)), keys.mT)
        scores = scores if scoring.cap is None else self.cap(Tracked(scores), scoring.cap).x
        chances = layers.masked_softmax(scores.masked_fill(~visible, -math.inf))
        chances = dropout(chances, self._dropout, seed=next(self._seeds))
        return Tracked(layers.grouped_matmul(chances, values).transpose(1, 2).flatten(2))
