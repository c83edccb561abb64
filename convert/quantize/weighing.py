"""How much each layer, and each calibration token in it, matters to the model's predictions."""

from functools import partial
from itertools import groupby
from typing import TypedDict

import torch
from torch import Tensor

from ...sparse_ops import BadInput, seeded
from ...sparse_ops.byte_rule import RUN
from ...sparse_ops.model.architecture import EMBEDDING, HEAD
from ..calibration.floats import product
from ..calibration.gradients import Seen, backward_pass
from ..calibration.job import Job
from ..sources.factor_files import short_name
from .transform import cholesky, column_scales, mixed_moments, mixed_weights

SPAN = 512  # columns whose correlations count towards a sensitivity


class Weighing(TypedDict):
    sensitivities: dict[str, float]  # the loss, for errors as large as the weights
    token_weights: dict[str, Tensor]  # [samples, context]
    table_moments: Tensor  # of what meets the embedding's rows


def _row_squares(weight: Tensor) -> Tensor:
    """A row's errors are in proportion to it."""
    return torch.linalg.vector_norm(weight, dim=1).square() / weight.shape[1]


def _sensitivity(name: str, weight: Tensor, spans: list[Tensor], tokens: int) -> float:
    """What is left of the weighted squared inputs once each column's error has been passed on."""
    if not all(x.isfinite().all() for x in spans):
        raise BadInput(f"{short_name(name)}: its inputs or gradients overflow float32 on the calibration text")
    scales = column_scales(weight.square().mean(0), torch.cat([x.diagonal() for x in spans]))
    pairs = zip(spans, scales.split(SPAN), strict=True)
    left = [cholesky(mixed_moments(x.clone(), own, tokens)).diagonal() for x, own in pairs]
    some = weight[:: max(1, len(weight) // 2048)]
    sizes = mixed_weights(some, scales).square().mean(0).view(-1, RUN).mean(1) / some.square().mean().clamp(min=1e-30)
    return float(torch.cat(left).square().view(-1, RUN).sum(1) @ sizes)


class _Tally:
    """One layer's sums over this rank's tokens."""

    def __init__(self, weight: Tensor, span: int) -> None:
        self.weight, self.rows, self.span = weight, _row_squares(weight), span
        self.moments = [weight.new_zeros(len(x), len(x)) for x in weight[0].split(span)]
        self.tokens: list[Tensor] = []

    def add(self, seen: Seen) -> None:
        """An error in an embedding's row meets the gradient, as another layer's meets its input."""
        is_lookup = seen.name == EMBEDDING
        if seen.experts is not None:
            weights = (seen.slope.square() * self.rows.view(-1, seen.slope.shape[1])[seen.experts]).sum(1)
        else:
            weights = self.rows[seen.x] if is_lookup else seen.slope.square() @ self.rows
        self.tokens.append(weights.cpu())
        weighted = ((seen.slope if is_lookup else seen.x) * weights.sqrt()[:, None]).T.contiguous()
        for total, part in zip(self.moments, weighted.split(self.span), strict=True):
            total += product(part, part)


def weigh(job: Job) -> Weighing:
    """The labels are drawn from the model's own predictions, so the squared gradients measure the KL divergence."""
    model, ranks, layout = job.model, job.ranks, job.model.base.architecture
    draws = (seeded.uniform(job.ids.shape, "labels")[job.own].flatten().to(model.device) + 1) / 2

    def labels(chances: Tensor, _: Tensor) -> Tensor:
        nonlocal draws
        own, draws = draws.tensor_split([len(chances)])
        return torch.searchsorted(chances.cumsum(1), own[:, None])[:, 0].clamp(max=chances.shape[1] - 1)

    sensitivities: dict[str, float] = {}
    token_weights: dict[str, Tensor] = {}
    tables: dict[str, Tensor] = {}
    advance = partial(job.phases, "weighing the layers")
    passing = backward_pass(model, job.ids[job.own], labels, 0, job.work.scratch, advance)
    for _, block in groupby(passing, lambda seen: seen.name.split(".")[:3]):
        tallies: dict[str, _Tally] = {}
        for seen in block:
            if seen.name not in tallies:
                tallies[seen.name] = _Tally(seen.weight, layout.width if seen.name in (EMBEDDING, HEAD) else SPAN)
            tallies[seen.name].add(seen)
        for name, tally in tallies.items():
            token_weights[name] = torch.zeros(job.ids.shape)
            token_weights[name][job.own] = torch.cat(tally.tokens).view(*job.ids[job.own].shape, -1).sum(2)
            token_weights[name] = ranks.add_up(token_weights[name].to(model.device)).cpu()
            spans = [ranks.add_up(x) for x in tally.moments]
            if name in (EMBEDDING, HEAD):
                name = EMBEDDING if layout.tied else name
                tables[name] = tables.get(name, 0) + spans[0]
                spans = [tables[name][i : i + SPAN, i : i + SPAN] for i in range(0, layout.width, SPAN)]
            sensitivities[name] = _sensitivity(name, tally.weight, spans, job.ids.numel())
    return Weighing(sensitivities=sensitivities, token_weights=token_weights, table_moments=tables[EMBEDDING].cpu())
