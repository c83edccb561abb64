"""A whole compression: calibrate, plan, fit block by block, and convert."""

import copy
import hashlib
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...sparse_ops import BadInput
from ...sparse_ops.devices import find_device
from ...sparse_ops.parallel.ranks import Ranks, join_ranks
from ..building import Progress
from ..checkpoint.config import check_context
from ..conversion import write_conversion
from ..digest import tensor_digest
from ..hub import read_tokenizer
from ..sources import open_source
from ..sources.base import BaseModel
from ..sources.factors import with_factors
from ..staging import reading, staged_folder
from ..staging.kinds import CHECKPOINT, LEGACY, Kind
from . import calibration
from .blocks import FloatModel
from .fitting import Fitter, Streams, install
from .plan import Plan, even_plan, weighted_plan
from .sensitivity import second_moments
from .settings import Settings
from .workspace import Workspace

SENSITIVITY_TOKENS = 8192  # enough for a diagonal
PATIENCE = timedelta(hours=12)  # the others wait while rank 0 writes the calibration text or the checkpoint

Phases = Callable[[str, float], None]  # a phase's name, and how much of it is done, from 0 to 1


def _check_request(base: BaseModel, settings: Settings, calibration_file: str | Path | None, bits: int) -> None:
    """What would be ignored, or refused only after hours of work."""
    check_context(base.config, settings.context)
    if calibration_file == "":  # an unset shell variable
        raise BadInput("the calibration file's name is empty")
    if calibration_file and settings.seed:
        raise BadInput("--seed is for the text that the model writes, so it has no use with --calibration")
    if bits not in (16, 8):
        raise BadInput(f"bits is {bits}; it must be 16 or 8")
    if base.folder:
        read_tokenizer(base.folder)


def _job(base: BaseModel, settings: Settings, ids: Tensor | None) -> dict[str, Any]:
    weights = hashlib.sha256(base.config.to_json_string().encode())
    for name in sorted(base.readers):
        weights.update(tensor_digest(base.readers[name]()).encode())
    return asdict(settings) | {"base model": weights.hexdigest(), "calibration": ids is not None and tensor_digest(ids)}


def _plan(model: FloatModel, settings: Settings, ids: Tensor, work: Workspace, ranks: Ranks, phases: Phases) -> Plan:
    blocks = settings.chosen_blocks(model.config.num_hidden_layers)
    block = model.base.architecture.blocks[0].shapes
    shapes = {f"model.layers.{index}.{name}": shape for index in blocks for name, shape in block.items()}
    if settings.published:
        return even_plan(shapes, 1 - settings.sparsity)
    moments = ranks.from_first(partial(work.saved, "moments.pt"))
    if moments is None:
        some = ids[:: max(1, ids.numel() // SENSITIVITY_TOKENS)][ranks.rank :: ranks.size]
        moments = second_moments(model, some, blocks, work.scratch, partial(phases, "weighing the layers"))
        moments = {name: ranks.add_up(total) for name, total in moments.items()}
        ranks.from_first(partial(work.kept, "moments.pt", lambda: moments))
    return ranks.from_first(partial(weighted_plan, model.base, shapes, moments, 1 - settings.sparsity))


def _fit_blocks(fitter: Fitter, blocks: list[int], ids: Tensor, work: Workspace, phases: Phases) -> None:
    model, ranks = fitter.model, fitter.ranks
    inputs = model.embed(ids[ranks.rank :: ranks.size])
    streams, fitted = Streams(inputs, [] if fitter.published else inputs), 0
    remaining = ranks.from_first(lambda: [index for index in blocks if not work.has_block(index)])
    phase = (
        "compressing" if remaining == blocks else f"compressing, resumed after {len(blocks) - len(remaining)} blocks"
    )
    for index in range(max(remaining, default=-1) + 1):
        dense = model.block(index)
        block = copy.deepcopy(dense)
        if index in remaining:
            phases(phase, fitted / len(remaining))
            factors = fitter.fit_block(index, block, dense, streams)
            ranks.from_first(partial(work.write_block, index, factors))
            fitted += 1
        elif index in blocks:
            install(
                block, ranks.from_first(partial(work.read_block, index, model.base.architecture.blocks[index].shapes))
            )
        if index < remaining[-1]:
            streams = Streams([model.run(block, x) for x in streams.ours], [model.run(dense, x) for x in streams.dense])
    phases(phase, 1)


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
    overwrite: bool = False,
    phases: Phases = lambda phase, done: None,
    progress: Progress | None = None,
) -> None:
    """Writes a checkpoint. Until then its work is in `OUTPUT.partial`, from which the same call goes on."""
    settings, work = settings or Settings(), Workspace(output)
    place, ranks = find_device(device or ("cuda" if torch.cuda.is_available() else "cpu")), join_ranks(PATIENCE)
    ranks.take(place)
    base = open_source(base_model)
    _check_request(base, settings, calibration_file, bits)
    blocks, model = settings.chosen_blocks(base.config.num_hidden_layers), FloatModel(base, place)
    with reading(base.folder, calibration_file), ExitStack() as held, ExitStack() as outputs:
        staged: dict[Kind, Path] = {}

        def start() -> Tensor:
            held.enter_context(work.held())
            for kind, target in ((CHECKPOINT, output), (LEGACY, save_legacy)):
                if target is not None:
                    staged[kind] = outputs.enter_context(staged_folder(target, overwrite, kind))
            given = calibration.from_file(base, Path(calibration_file), settings) if calibration_file else None
            work.open(_job(base, settings, given), overwrite)
            write = partial(calibration.self_written, base, settings, partial(phases, "writing calibration text"))
            return work.kept("tokens.pt", write).clone() if given is None else given

        def finish() -> None:
            if LEGACY in staged:
                shutil.copytree(work.factors, staged[LEGACY], ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
            write_conversion(with_factors(base, work.factors), bits, progress, staged[CHECKPOINT])
            outputs.close()
            work.clear(overwrite)

        ids = ranks.from_first(start)
        work.scratch.mkdir(parents=True, exist_ok=True)  # on a rank with a disk of its own
        plan = _plan(model, settings, ids, work, ranks, phases)
        _fit_blocks(Fitter(model, plan, ranks, settings.published), blocks, ids, work, phases)
        ranks.from_first(finish)
