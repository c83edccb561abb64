"""A whole compression: calibrate, plan, fit block by block, and convert."""

import copy
import shutil
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from ...sparse_ops import BadInput
from ...sparse_ops.arithmetic import MAX_FACTOR
from ...sparse_ops.model.architecture import STACKS, Architecture
from ...sparse_ops.parallel.ranks import join_ranks
from ..building import Progress
from ..calibration.blocks import Streams
from ..calibration.gradients import Seen, backward_pass
from ..calibration.job import PATIENCE, Job, Phases, calibrated_job
from ..sources import open_source
from ..sources.experts import expert_name
from ..sources.factor_files import read_factors, write_factors
from ..sources.factors import with_factors
from ..staging.kinds import CHECKPOINT, LEGACY
from ..summary import Summary
from .fitting import Factors, Fitter, install
from .plan import Plan, even_plan, weighted_plan
from .settings import Settings

SENSITIVITY_TOKENS = 8192  # enough for a diagonal
FACTORS = "factors"  # the workspace's folder of them


def _slope_squares(seen: Seen) -> Tensor:
    """For each of the layer's rows."""
    if seen.experts is None:
        return seen.slope.square().sum(0)
    each = seen.slope.new_zeros(len(seen.weight)).view(-1, seen.slope.shape[1])
    return each.index_add_(0, seen.experts, seen.slope.square()).flatten()


def _plan(job: Job, settings: Settings, blocks: list[int]) -> Plan:
    model, ranks = job.model, job.ranks
    shapes = {f"model.layers.{i}.{name}": x for i in blocks for name, x in model.layout.blocks[i].shapes.items()}
    if settings.published:
        return even_plan(shapes, 1 - settings.sparsity)
    if (moments := ranks.from_first(partial(job.work.saved, "moments.pt"))) is None:
        some = job.ids[:: max(1, job.ids.numel() // SENSITIVITY_TOKENS)][job.own]
        sums, advance = (
            {name: torch.zeros(n + m) for name, (m, n) in shapes.items()},
            partial(job.phases, "weighing the layers"),
        )
        for seen in backward_pass(model, some, lambda _, following: following, blocks[0], job.work.scratch, advance):
            if seen.name in sums:
                sums[seen.name] += torch.cat([seen.x.square().sum(0), _slope_squares(seen)]).cpu()
        moments = {name: ranks.add_up(total) for name, total in sums.items()}
        ranks.from_first(partial(job.work.kept, "moments.pt", lambda: moments))
    return ranks.from_first(partial(weighted_plan, model.base, shapes, moments, 1 - settings.sparsity))


def _read_block(job: Job, index: int) -> Factors:
    folder, layout = job.work.folder / FACTORS / str(index), job.model.layout.blocks[index]
    shapes = {name: shape for name, shape in layout.shapes.items() if name not in STACKS}
    for name, expert in product(STACKS, range(count := layout.experts.count if layout.experts else 0)):
        shapes[expert_name(name, expert)] = layout.shapes[name][0] // count, layout.shapes[name][1]
    return {name: read_factors(folder / name, *shape).dense() for name, shape in shapes.items()}


def _write_block(job: Job, index: int, factors: Factors) -> None:
    with job.work.piece(f"{FACTORS}/{index}") as folder:
        for name, (a, b) in factors.items():
            write_factors(folder / name, a, b)


def _fit_blocks(job: Job, fitter: Fitter, blocks: list[int]) -> None:
    model, ranks, inputs = job.model, job.ranks, job.model.embed(job.ids[job.own])
    streams, fitted = Streams(inputs, [] if fitter.published else inputs), 0
    remaining = ranks.from_first(lambda: [x for x in blocks if not (job.work.folder / FACTORS / str(x)).exists()])
    phase = job.resumed("compressing", len(blocks) - len(remaining))
    for index in range(max(remaining, default=-1) + 1):
        dense = model.block(index)
        block = copy.deepcopy(dense)
        if index in remaining:
            job.phases(phase, fitted / len(remaining))
            ranks.from_first(partial(_write_block, job, index, fitter.fit_block(index, block, dense, streams)))
            fitted += 1
        elif index in blocks:
            install(block, ranks.from_first(partial(_read_block, job, index)))
        if index < remaining[-1]:
            streams = Streams([model.run(block, x) for x in streams.ours], [model.run(dense, x) for x in streams.dense])
    job.phases(phase, 1)


def _check_stacks(model: Architecture, blocks: list[int], samples: int) -> None:
    if model.stacks and (ranks := join_ranks(PATIENCE).size) > samples:
        raise BadInput(f"each of the {ranks} ranks needs a sample of its own; raise --samples")
    for name, (m, n) in (item for index in blocks for item in model.blocks[index].shapes.items()):
        if name in STACKS and m * n > MAX_FACTOR:
            raise BadInput(f"the experts of {name} have {m * n} weights together; a factor may have at most 2^30")


@torch.no_grad()
def compress(
    base_model: str | Path,
    output: str | Path,
    settings: Settings | None = None,
    *,
    calibration_file: str | Path | None = None,
    bits: int = 16,
    save_legacy: str | Path | None = None,
    device: str | None = None,
    max_context: int | None = None,
    overwrite: bool = False,
    phases: Phases = lambda phase, done: None,
    progress: Progress | None = None,
) -> Summary:
    """Writes a checkpoint. Until then its work is in `OUTPUT.partial`, from which the same call goes on."""
    if bits not in (16, 8):
        raise BadInput(f"bits is {bits}; it must be 16 or 8")
    settings, base = settings or Settings(), open_source(base_model, max_context=max_context)
    blocks, targets = settings.chosen_blocks(base.config.num_hidden_layers), {CHECKPOINT: output, LEGACY: save_legacy}
    _check_stacks(base.architecture, blocks, settings.samples)
    with calibrated_job(base, settings, calibration_file, targets, device, overwrite, phases) as job:

        def finish() -> Summary:
            factors = job.work.folder / FACTORS
            if LEGACY in job.staged:
                shutil.copytree(factors, job.staged[LEGACY], ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
            return job.write(with_factors(base, factors), bits, progress)

        _fit_blocks(job, Fitter(job.model, _plan(job, settings, blocks), job.ranks, settings.published), blocks)
        return job.ranks.from_first(finish)
