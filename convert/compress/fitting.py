"""Fits one block's layers, in the order in which they run, to the calibration text."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...sparse_ops import BadInput
from ...sparse_ops.parallel.ranks import Ranks
from ..calibration.blocks import STAGES, FloatModel, Streams
from ..calibration.floats import product
from .factorise import OURS, PUBLISHED, factorise
from .plan import Plan, column_weights

SILENT = 1e-20  # a sum of squared inputs, as after a layer or a norm of zeros
DAMPING = 0.01
CORRECTION_DAMPING = 0.1  # the correction is a regression on few tokens, and would fit their noise

Factors = dict[str, tuple[Tensor, Tensor]]


def install(block: nn.Module, factors: Factors) -> None:
    for name, (a, b) in factors.items():
        weight = block.get_parameter(f"{name}.weight")
        weight.data = product(a.to(weight.device), b.to(weight.device).T).contiguous()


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

    def _gather(self, block: nn.Module, dense: nn.Module, streams: Streams, stage: dict[str, str]) -> list[Tensor]:
        """H, and then for each layer the sum over tokens of (dense output − our output) times the input."""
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
        return [self.ranks.add_up(total) for total in sums]

    def _fit_layer(self, name: str, weight: Tensor, moments: Tensor, drift: Tensor) -> tuple[Tensor, Tensor]:
        if moments.diagonal().max() < SILENT:  # calibration says nothing about this layer, so its columns count alike
            moments, drift = torch.eye(len(moments), device=weight.device), torch.zeros_like(drift)
        columns = column_weights(moments.diagonal())
        correlation = moments / columns / columns[:, None] / (1 if self.published else 1 + DAMPING)
        correlation.fill_diagonal_(1)
        target = weight * columns
        if not self.published:
            damped = correlation + CORRECTION_DAMPING * torch.eye(len(columns), device=weight.device)
            target += torch.cholesky_solve((drift / columns).T, torch.linalg.cholesky(damped)).T
        rows = self.plan.row_weights.get(name, torch.ones(len(weight))).to(weight.device)[:, None]
        rows = rows / (target * rows).square().mean().sqrt().clamp(min=1e-20)
        a, b = factorise(target * rows, correlation, self.plan.counts[name], PUBLISHED if self.published else OURS)
        return _kept_near(weight, (a / rows).contiguous(), (b / columns).contiguous())

    def fit_block(self, index: int, block: nn.Module, dense: nn.Module, streams: Streams) -> Factors:
        """Leaves the factors' products in `block`. The ranks deal out each stage's layers."""
        factors: Factors = {}
        for stage in STAGES:
            moments, *drifts = self._gather(block, dense, streams, stage)
            if not moments.isfinite().all():
                raise BadInput(f"{index}/{next(iter(stage))}: its calibration inputs are not finite")
            fitted: Factors = {}
            for place, (name, drift) in enumerate(zip(stage, drifts, strict=True), len(factors)):
                weight = block.get_parameter(f"{name}.weight")
                if place % self.ranks.size == self.ranks.rank and weight.any():  # a layer of zeros stays one
                    fitted[name] = self._fit_layer(f"model.layers.{index}.{name}", weight, moments, drift)
                else:
                    (m, n), k = weight.shape, min(weight.shape)
                    fitted[name] = weight.new_zeros(m, k), weight.new_zeros(k, n)
            factors |= {name: (self.ranks.add_up(a), self.ranks.add_up(b)) for name, (a, b) in fitted.items()}
            if not self.published:  # which takes every H from the block as it came
                install(block, fitted)
        install(block, factors)
        return factors
