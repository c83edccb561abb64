"""What a calibrated run does first and last: it claims its outputs, finds its text, and writes the checkpoint."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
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
from ..checkpoint.layout import check_context
from ..checkpoint.storage import record_quality
from ..conversion import write_conversion
from ..digest import tensor_digest
from ..sources.base import BaseModel
from ..staging import reading, staged_folder
from ..staging.kinds import CHECKPOINT, Kind
from ..summary import Summary
from . import tokens
from .agreement import judge
from .blocks import FloatModel
from .workspace import Workspace

PATIENCE = timedelta(hours=12)  # the others wait while rank 0 writes the calibration text or the checkpoint

Phases = Callable[[str, float], None]  # a phase's name, and how much of it is done, from 0 to 1


@dataclass(frozen=True)
class Job:
    model: FloatModel
    ranks: Ranks
    work: Workspace
    phases: Phases
    ids: Tensor  # [samples, context]
    held_out: Tensor
    staged: Mapping[Kind, Path]  # only rank 0 has them

    @property
    def own(self) -> slice:
        """This rank's samples."""
        return slice(self.ranks.rank, None, self.ranks.size)

    def resumed(self, phase: str, done: int) -> str:
        return f"{phase}, resumed after {done} blocks" if done else phase

    def write(self, source: BaseModel, bits: int, progress: Progress | None) -> Summary:
        """For rank 0 to call."""
        summary = write_conversion(source, bits, progress, folder := self.staged[CHECKPOINT])
        if not len(self.held_out):
            return summary
        self.phases("judging on held-out text", 0)
        record_quality(folder, quality := asdict(judge(folder, self.model, self.held_out)))
        return replace(summary, quality=quality)


def _check_request(base: BaseModel, settings: tokens.Calibration, file: str | Path | None) -> None:
    """What would be ignored, or refused only after hours of work."""
    check_context(base.config, settings.context)
    if file == "":  # an unset shell variable
        raise BadInput("the calibration file's name is empty")
    if file and settings.seed:
        raise BadInput("--seed is for the text that the model writes, so it has no use with --calibration")
    base.tokenizer()


def _description(base: BaseModel, settings: Any, ids: Tensor | None) -> dict[str, Any]:
    weights = hashlib.sha256(base.config.to_json_string().encode())
    for name in sorted(base.readers):
        weights.update(tensor_digest(base.readers[name]()).encode())
    return asdict(settings) | {"base model": weights.hexdigest(), "calibration": ids is not None and tensor_digest(ids)}


@contextmanager
def calibrated_job(
    base: BaseModel,
    settings: tokens.Calibration,
    file: str | Path | None,
    targets: Mapping[Kind, Any],
    device: str | None,
    overwrite: bool,
    phases: Phases,
) -> Iterator[Job]:
    """The outputs appear when it ends. Until then the work is in `OUTPUT.partial`, from which the same call goes on."""
    work = Workspace(targets[CHECKPOINT])
    place, ranks = find_device(device or ("cuda" if torch.cuda.is_available() else "cpu")), join_ranks(PATIENCE)
    ranks.take(place)
    _check_request(base, settings, file)
    with reading(*base.paths, file), ExitStack() as held, ExitStack() as outputs:
        staged: dict[Kind, Path] = {}

        def start() -> Tensor:
            held.enter_context(work.held())
            for kind, target in targets.items():
                if target is not None:
                    staged[kind] = outputs.enter_context(staged_folder(target, overwrite, kind))
            given = tokens.from_file(base, Path(file), settings) if file else None
            work.open(_description(base, settings, given), overwrite)
            write = partial(tokens.self_written, base, settings, partial(phases, "writing calibration text"))
            return work.kept("tokens.pt", write).clone() if given is None else given

        def finish() -> None:
            outputs.close()
            work.clear(overwrite)

        ids = ranks.from_first(start)
        work.scratch.mkdir(parents=True, exist_ok=True)  # on a rank with a disk of its own
        ids, spare = ids[: settings.samples], ids[settings.samples :]
        held_out = spare[[not (ids == sample).all(1).any() for sample in spare]] if len(spare) else spare
        yield Job(FloatModel(base, place), ranks, work, phases, ids, held_out, staged)
        ranks.from_first(finish)
