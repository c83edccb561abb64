"""Shares the non-zeros between layers, and says how much each row matters."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from ..calibration.floats import product
from ..sources.base import BaseModel

# Measured on SmolLM2-135M: a layer's weighted squared error falls by e^-7.2 for each unit of density, and is
# within a factor of 1.4 of a constant times the geometric mean of its squared singular values.
SLOPE = 7.2
MOST_DENSE = 0.9  # beyond this, factors are larger and slower than the dense weight
SAMPLED_EXPERTS = 8


@dataclass(frozen=True)
class Plan:
    counts: dict[str, int]  # of non-zeros, by layer, with a layer's experts together
    row_weights: dict[str, Tensor]  # empty if all rows count alike


def column_weights(squares: Tensor) -> Tensor:
    """From the diagonal of H. The floor keeps a column that calibration never excites from being left free."""
    return (squares + 0.01 * squares.median() + 1e-12 * squares.max() + 1e-30).sqrt()


def even_plan(shapes: dict[str, tuple[int, int]], density: float) -> Plan:
    return Plan({name: int(density * m * n) for name, (m, n) in shapes.items()}, {})


def _log_error(scaled: Tensor) -> float:
    """Per weight, up to a constant."""
    wide = scaled if scaled.shape[0] < scaled.shape[1] else scaled.T
    peak = float(wide.abs().max()) or 1.0
    gram = product(wide / peak, wide / peak).double()
    gram.diagonal().add_(0.01 * gram.diagonal().mean() + 1e-30)
    return 2 * float(torch.linalg.cholesky(gram).diagonal().log().mean()) + math.log(peak**2 / wide.shape[1])


def share_density(log_errors: Tensor, sizes: Tensor, density: float) -> Tensor:
    """Densities at which one more non-zero gains the same in every layer, with the given mean over all weights."""
    least, most = 0.5 * density, max(MOST_DENSE, density)
    offsets = (log_errors - log_errors.min()) / SLOPE
    low, high = least - float(offsets.max()), most
    for _ in range(60):
        middle = (low + high) / 2
        fits = (offsets + middle).clamp(least, most) @ sizes <= density * sizes.sum()
        low, high = (middle, high) if fits else (low, middle)
    return (offsets + low).clamp(least, most)


def weighted_plan(
    base: BaseModel, shapes: dict[str, tuple[int, int]], moments: dict[str, Tensor], density: float
) -> Plan:
    """`moments` are each layer's sums of squared inputs, and then of squared output gradients."""
    row_weights, log_errors = {}, []
    for name, (m, n) in shapes.items():
        inputs, slopes = moments[name].split([n, m])
        row_weights[name] = (slopes + 0.05 * slopes.mean() + 1e-30).sqrt()
        weight, experts = base.weight(f"{name}.weight", m, n), base.architecture.experts_in(name)
        # A layer's experts get equal shares, so one that calibration never reaches is not starved.
        rows = row_weights[name].view(experts, -1, 1)
        rows = rows * (rows.square().mean() / rows.square().mean(1, keepdim=True)).sqrt() if experts > 1 else rows
        some = list(zip(weight.chunk(experts), rows, strict=True))[:: -(-experts // SAMPLED_EXPERTS)]
        log_errors.append(fmean(_log_error(x.float() * column_weights(inputs) * own) for x, own in some))
    sizes = torch.tensor([m * n for m, n in shapes.values()], dtype=torch.float64)
    counts = share_density(sizes.new_tensor(log_errors), sizes, density) * sizes
    return Plan(dict(zip(shapes, counts.long().tolist(), strict=True)), row_weights)
