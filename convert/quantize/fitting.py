"""Fits layers to the calibration text in the order in which they run, each making up for the errors before it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...sparse_ops import BadInput, DenseLinear, formats
from ...sparse_ops.byte_rule import RUN, hadamard
from ...sparse_ops.formats.packed import Packed, Tensors
from ...sparse_ops.model.architecture import EMBEDDING, HEAD
from ...sparse_ops.model.matrix import Matrix
from ..calibration.blocks import QuickLinear, Streams, batches, stages, watching
from ..calibration.experts import EXPERT_STAGES, FloatExperts, FloatStack, Routed
from ..calibration.floats import add_gram, product
from ..calibration.job import Job
from ..sources.factor_files import short_name
from .rounding import round_rows
from .transform import cholesky, column_scales, mixed_moments, mixed_weights
from .weighing import Weighing

AIM = 0.8  # of the correction towards the dense model's outputs; all of it would fit the noise of so few tokens
MOST_SHIFT = 0.5  # of a row's size, so that a quiet layer does not turn into a correction of the others
POWER = 0.4  # of a token's squared gradient, as its weight; at 1, a few tokens would decide everything
ROWS = 4096  # that are rounded at once

Fitted = dict[str, Tensors]  # each layer's stored tensors
Inputs = Callable[[int], tuple[Tensor, Tensor]]  # an expert's, in our model and in the dense one


def packed(stored: Tensors) -> Packed:
    return formats.checked(len(stored["column_scales"]), stored)


def _not_finite(layers: Iterable[str]) -> BadInput:
    return BadInput(f"{short_name(next(iter(layers)))}: its calibration inputs are not finite")


def install(block: nn.Module, fitted: Fitted) -> None:
    """On a CPU the exact kernels are also the fastest way to run it."""
    for name, stored in fitted.items():
        layer = block.get_submodule(name)
        if isinstance(layer, QuickLinear):
            block.set_submodule(name, DenseLinear(Matrix(packed(stored)), layer.bias))  # type: ignore[arg-type]
        else:
            layer.get_parameter("weight").data = packed(stored).stored_on(layer.weight.device).floats()  # type: ignore[arg-type]


@dataclass(frozen=True)
class Fitter:
    job: Job
    weighing: Weighing
    bits: Mapping[str, int]

    def _token_weights(self, names: Iterable[str]) -> Iterable[Tensor]:
        """For each of this rank's batches, [tokens, 1]: the root of each token's weight in these layers."""
        weights = sum(self.weighing["token_weights"][name] * 4.0 ** -self.bits[name] for name in names)
        assert isinstance(weights, Tensor)
        roots = (weights / weights.mean().clamp(min=1e-35) + 1e-6) ** (POWER / 2)
        return (x.reshape(-1, 1).to(self.job.model.device) for x in batches(roots[self.job.own]))

    def _gather(
        self, n: int, pairs: Iterable[Sequence[Tensor]], m: int, weights: Iterable[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """From each batch's inputs [tokens, n] and shortfalls [tokens, m], the weighted sums of their products."""
        moments, drift = (torch.zeros(rows, n, device=self.job.model.device) for rows in (n, m))
        for (x, shortfall), roots in zip(pairs, weights, strict=True):
            x = (x * roots).T.contiguous()
            add_gram(moments, x)
            drift += product((shortfall * roots).T, x)
        return self.job.ranks.add_up(moments), self.job.ranks.add_up(drift)

    def _scales(self, weights: Mapping[str, Tensor], input_squares: Tensor) -> Tensor:
        """Layers that have one input share their column scales, so that a kernel transforms it once."""
        if not input_squares.isfinite().all():
            raise _not_finite(weights)
        squares = sum(x.square().mean(0) / x.square().mean().clamp(min=1e-30) for x in weights.values())
        own = column_scales(squares, input_squares, min(self.bits[name] for name in weights))  # type: ignore[arg-type]
        return self.job.ranks.from_first(own.cpu).to(input_squares.device)

    def _round(
        self,
        weights: Mapping[str, Tensor],
        moments: Tensor,
        drifts: Mapping[str, Tensor],
        scales: Tensor | None = None,
        tokens: int | None = None,
    ) -> Fitted:
        """Layers that have one input, whose moments are those of so many tokens, or by default of all."""
        ranks = self.job.ranks
        if not all(x.isfinite().all() for x in (moments, *drifts.values())):
            raise _not_finite(weights)
        scales = self._scales(weights, moments.diagonal()) if scales is None else scales
        moments = mixed_moments(moments, scales, tokens or self.job.ids.numel())
        runs = moments.diagonal().view(-1, RUN).sum(1).argsort()  # the heaviest is rounded first, with most to lean on
        order = (runs[:, None] * RUN + torch.arange(RUN, device=runs.device)).flatten()
        moments = moments[order[:, None], order]
        factor, fitted = cholesky(moments), {}
        del moments

        def round_some(name: str, rows: Tensor) -> Tensors:
            target = mixed_weights(weights[name][rows], scales)[:, order]
            if name in drifts:
                drift = hadamard(drifts[name][rows] * scales.float())[:, order]
                shift = torch.cholesky_solve(drift.T, factor).T
                room = MOST_SHIFT * target.norm(dim=1) / shift.norm(dim=1)
                target.addcmul_(shift, room.nan_to_num().clamp(max=AIM)[:, None])
            stored = round_rows(target, factor, self.bits[name])
            return {part: (x if x.ndim == 1 else x[:, runs.argsort()]).cpu() for part, x in stored.items()}

        for name, weight in weights.items():
            own = torch.arange(len(weight), device=weight.device).tensor_split(ranks.size)[ranks.rank]
            parts = [round_some(name, rows) for rows in own.split(ROWS) if len(rows)]
            parts = [part for some in ranks.from_each(parts.copy) for part in some]
            stored = {key: torch.cat([x[key] for x in parts]) for key in parts[0]}
            values = stored["values"] if "tables" in stored else stored["values"].flatten(1)
            fitted[name] = stored | {"values": values, "column_scales": scales.cpu()}
        return fitted

    def _fit_inputs(self, weights: dict[str, Tensor], pairs: Iterable[Sequence[Tensor]]) -> Fitted:
        """From each batch's inputs, ours and the dense model's."""
        n = next(iter(weights.values())).shape[1]
        moments, drift = self._gather(n, ((x, dense - x) for x, dense in pairs), n, self._token_weights(weights))
        return self._round(weights, moments, {name: product(x, drift.T) for name, x in weights.items()})

    def _fit_stacks(self, stacks: dict[str, FloatStack], picks: list[Tensor], inputs: Inputs) -> Fitted:
        """Each expert is rounded for its own tokens, under column scales that suit them all."""
        ranks, roots, parts = self.job.ranks, torch.cat(list(self._token_weights(stacks))), []
        squares = sum((inputs(expert)[0] * roots[own]).square().sum(0) for expert, own in enumerate(picks))
        scales = self._scales({name: x.weight for name, x in stacks.items()}, ranks.add_up(squares))  # type: ignore[arg-type]
        counts = ranks.add_up(torch.tensor(list(map(len, picks)), device=roots.device)).tolist()
        for expert, own in enumerate(picks):
            weights, (x, dense) = {name: stack.rows(expert) for name, stack in stacks.items()}, inputs(expert)
            shortfalls = [product(dense - x, weight) for weight in weights.values()]
            sizes = [len(weight) for weight in weights.values()]
            moments, drift = self._gather(x.shape[1], [(x, torch.cat(shortfalls, 1))], sum(sizes), [roots[own]])
            drifts = dict(zip(weights, drift.split(sizes), strict=True))
            parts.append(self._round(weights, moments, drifts, scales, counts[expert]))
        return {
            name: {
                key: x if key == "column_scales" else torch.cat([part[name][key] for part in parts])
                for key, x in first.items()
            }
            for name, first in parts[0].items()
        }

    def _fit_experts(self, prefix: str, block: nn.Module, routed: Routed) -> Fitted:
        ours: FloatExperts = block.get_submodule("mlp.experts")  # type: ignore[assignment]
        dense, fitted = ours.twin(), Fitted()
        for stage in EXPERT_STAGES:
            stacks: dict[str, Any] = {prefix + name: block.get_submodule(name) for name in stage}
            found = self._fit_stacks(stacks, routed.picks, partial(routed.inputs, stage[0], ours=ours, dense=dense))
            install(block, {name.removeprefix(prefix): x for name, x in found.items()})
            fitted |= found
        return fitted

    def embedding(self) -> Fitted:
        table = self.job.model.table(EMBEDDING)
        return self._round({EMBEDDING: table}, self.weighing["table_moments"].to(table.device, copy=True), {})

    def head(self, streams: Streams) -> Fitted:
        norm, linear, _ = self.job.model.head()
        pairs = ([norm(x).flatten(0, 1) for x in pair] for pair in zip(streams.ours, streams.dense, strict=True))
        return self._fit_inputs({HEAD: linear.weight}, pairs)  # type: ignore[dict-item]

    def block(self, index: int, block: nn.Module, streams: Streams) -> tuple[Fitted, list[Tensor]]:
        """Leaves the fitted layers in `block`. It also gives the dense block's outputs."""
        model, prefix, fitted = self.job.model, f"model.layers.{index}.", Fitted()
        # Layers that write to the residual stream are matched there. The others are matched by their input.
        plain, has_experts = stages(model.layout, index), model.layout.blocks[index].experts is not None
        goals = [point if point != name else f">{name}" for name, point in (next(iter(x.items())) for x in plain)]
        dense = []
        for x in streams.dense:
            with watching(block, [*goals, "", *[">mlp"] * has_experts]) as seen:
                model.run(block, x)
            dense.append(seen)
        for stage, goal in zip(plain, goals, strict=True):
            weights: dict[str, Tensor] = {prefix + name: block.get_parameter(f"{name}.weight") for name in stage}
            source = f">{next(iter(stage))}"
            taps = zip((model.tap(block, x, [source, goal]) for x in streams.ours), dense, strict=True)
            if goal == source:
                found = self._fit_inputs(weights, ((x, seen.pop(goal).flatten(0, 1)) for (x, _), seen in taps))
            else:
                ((name, weight),) = weights.items()
                pairs = ((x, seen[goal].flatten(0, 1) - got) for (x, got), seen in taps)
                moments, drift = self._gather(weight.shape[1], pairs, len(weight), self._token_weights([name]))
                found = self._round(weights, moments, {name: drift})
            install(block, {name.removeprefix(prefix): x for name, x in found.items()})
            fitted |= found
        if has_experts:
            routed = model.routed(block, streams.ours, [seen.pop(">mlp").flatten(0, 1) for seen in dense])
            fitted |= self._fit_experts(prefix, block, routed)
        return fitted, [seen[""] for seen in dense]
