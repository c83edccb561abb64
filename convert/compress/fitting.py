"""Fits one block's layers, in the order in which they run, to the calibration text."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...sparse_ops import BadInput
from ...sparse_ops.parallel.ranks import Ranks
from ..calibration.blocks import FloatModel, Streams, stages
from ..calibration.experts import EXPERT_STAGES, FloatExperts, Routed
from ..calibration.floats import product
from ..sources.experts import expert_name
from .factorise import OURS, PUBLISHED, factorise
from .plan import Plan, column_weights

SILENT = 1e-20  # a sum of squared inputs, as after a layer or a norm of zeros
DAMPING = 0.01
CORRECTION_DAMPING = 0.1  # the correction is a regression on few tokens, and would fit their noise

Factors = dict[str, tuple[Tensor, Tensor]]


class Task(NamedTuple):
    """A layer or one expert's part of it, with H and the sum over tokens of (dense output − ours) times the input."""

    layer: str
    expert: int | None
    moments: Tensor
    drift: Tensor

    @property
    def name(self) -> str:
        return self.layer if self.expert is None else expert_name(self.layer, self.expert)


def _weight(block: nn.Module, name: str) -> Tensor:
    if found := re.fullmatch(r"(.*)\.(\d+)(\.\w+)", name):
        return block.get_submodule(found[1] + found[3]).rows(int(found[2]))  # type: ignore[operator]
    return block.get_parameter(f"{name}.weight")


def install(block: nn.Module, factors: Factors) -> None:
    for name, (a, b) in factors.items():
        (weight := _weight(block, name)).copy_(product(a.to(weight.device), b.to(weight.device).T))


def _kept_near(weight: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Fitted to outputs, very sparse factors can end further from the weight than zero is, which conversion refuses.

    Any multiple of the product below twice the best one is closer than that.
    """
    whole = product(a, b.T)
    best = float((whole * weight).sum() / whole.square().sum())
    return (a * 1.8 * best if 0 < 1.8 * best < 1 else a), b


@dataclass(frozen=True)
class Fitter:
    model: FloatModel
    plan: Plan
    ranks: Ranks
    published: bool

    def _gather(self, block: nn.Module, dense: nn.Module, streams: Streams, stage: dict[str, str]) -> list[Task]:
        source, points = f">{next(iter(stage))}", [] if self.published else list(stage.values())
        weights = [block.get_parameter(f"{name}.weight") for name in stage]
        sums = [weights[0].new_zeros(weights[0].shape[1], weights[0].shape[1]), *map(torch.zeros_like, weights)]
        for i, batch in enumerate(streams.ours):
            x, *outputs = self.model.tap(block, batch, [source, *points])
            x = x.T.contiguous()
            sums[0] += product(x, x)
            if points:
                wanted = self.model.tap(dense, streams.dense[i], points)
                for total, got, goal in zip(sums[1:], outputs, wanted, strict=True):
                    total += product((goal - got).T, x)
        moments, *drifts = map(self.ranks.add_up, sums)
        return [Task(name, None, moments, drift) for name, drift in zip(stage, drifts, strict=True)]

    def _gather_experts(self, block: nn.Module, dense: nn.Module, routed: Routed) -> Iterator[list[Task]]:
        """An expert for each rank at a time. Each lot must be in `block` before the next is asked for."""
        ours: Any = (dense if self.published else block).get_submodule("mlp.experts")
        theirs: FloatExperts = dense.get_submodule("mlp.experts")  # type: ignore[assignment]
        for stage, first in itertools.product(EXPERT_STAGES, range(0, len(routed.picks), self.ranks.size)):
            tasks = []
            for expert in range(len(routed.picks))[first : first + self.ranks.size]:
                x, wanted = routed.inputs(stage[0], expert, ours, theirs)
                moments = self.ranks.add_up(product(x.T, x.T))
                for name in stage:
                    shortfall = product(wanted - x, _weight(dense, expert_name(name, expert)))
                    tasks.append(Task(name, expert, moments, self.ranks.add_up(product(shortfall.T, x.T))))
            yield tasks

    def _fit_layer(self, index: int, task: Task, weight: Tensor) -> tuple[Tensor, Tensor]:
        name, moments, drift = f"model.layers.{index}.{task.layer}", task.moments, task.drift
        experts = self.model.layout.experts_in(name)
        if moments.diagonal().max() < SILENT:  # calibration says nothing about this layer, so its columns count alike
            moments, drift = torch.eye(len(moments), device=weight.device), torch.zeros_like(drift)
        columns = column_weights(moments.diagonal())
        correlation = moments / columns / columns[:, None] / (1 if self.published else 1 + DAMPING)
        correlation.fill_diagonal_(1)
        target = weight * columns
        if not self.published:
            damped = correlation + CORRECTION_DAMPING * torch.eye(len(columns), device=weight.device)
            target += torch.cholesky_solve((drift / columns).T, torch.linalg.cholesky(damped)).T
        rows = self.plan.row_weights.get(name, torch.ones(experts * len(weight)))
        rows = rows.chunk(experts)[task.expert or 0].to(weight.device)[:, None]
        rows = rows / (target * rows).square().mean().sqrt().clamp(min=1e-20)
        a, b = factorise(
            target * rows, correlation, self.plan.counts[name] // experts, PUBLISHED if self.published else OURS
        )
        return _kept_near(weight, (a / rows).contiguous(), (b / columns).contiguous())

    def _tasks(self, index: int, block: nn.Module, dense: nn.Module, streams: Streams) -> Iterator[list[Task]]:
        for stage in stages(self.model.layout, index):
            yield self._gather(block, dense, streams, stage)
        if self.model.layout.blocks[index].experts:
            wanted = [self.model.tap(dense, x, [">mlp"])[0] for x in streams.dense]
            yield from self._gather_experts(block, dense, self.model.routed(block, streams.ours, wanted))

    def fit_block(self, index: int, block: nn.Module, dense: nn.Module, streams: Streams) -> Factors:
        """Leaves the factors' products in `block`. The ranks deal out each stage's layers."""
        factors: Factors = {}
        for tasks in self._tasks(index, block, dense, streams):
            fitted: Factors = {}
            for place, task in enumerate(tasks, len(factors)):
                if not task.moments.isfinite().all():
                    raise BadInput(f"{index}/{task.name}: its calibration inputs are not finite")
                weight = _weight(block, task.name)
                if place % self.ranks.size == self.ranks.rank and weight.any():  # a layer of zeros stays one
                    fitted[task.name] = self._fit_layer(index, task, weight)
                else:
                    (m, n), k = weight.shape, min(weight.shape)
                    fitted[task.name] = weight.new_zeros(m, k), weight.new_zeros(k, n)
            factors |= {name: (self.ranks.add_up(a), self.ranks.add_up(b)) for name, (a, b) in fitted.items()}
            if not self.published:  # which takes every H from the block as it came
                install(block, fitted)
        install(block, factors)
        return factors
