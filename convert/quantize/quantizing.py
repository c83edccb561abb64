"""A whole quantisation: weigh the layers, share the bits, fit block by block, and write the checkpoint."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import torch

from ...sparse_ops import BadInput
from ...sparse_ops.formats import Packed
from ...sparse_ops.model.architecture import EMBEDDING, HEAD
from ...sparse_ops.parallel.ranks import join_ranks
from ..building import Progress
from ..calibration.blocks import Streams, batches
from ..calibration.job import PATIENCE, Job, Phases, calibrated_job
from ..calibration.tokens import check_amount
from ..sources import open_source
from ..staging.kinds import CHECKPOINT
from ..summary import Summary
from .budget import coded_layers, share_bits, spare_bytes
from .fitting import Fitted, Fitter, install, packed
from .weighing import weigh

LEAST_BITS, MOST_BITS = 2.5, 8.1


@dataclass(frozen=True)
class Settings:
    SPREAD: ClassVar[int] = 64

    bits: float = 4.5  # the weight files' bits over the model's parameters, at most
    samples: int = 32
    context: int = 512  # tokens in a sample
    seed: int = 0  # of the text that the model writes for itself

    def __post_init__(self) -> None:
        if not LEAST_BITS <= self.bits <= MOST_BITS:
            raise BadInput(f"bits is {self.bits}; it must be from {LEAST_BITS} to {MOST_BITS}")
        check_amount(self)


def _piece(name: str) -> str:
    """The workspace's file for a layer: one for each block, and one for each table."""
    return f"layers/{'.'.join(name.split('.')[:3])}.pt"


def _saved(job: Job, name: str) -> Fitted | None:
    return job.ranks.from_first(partial(job.work.saved, _piece(name)))


def _keep(job: Job, fitted: Fitted) -> Fitted:
    job.ranks.from_first(partial(job.work.save, _piece(next(iter(fitted))), fitted))
    return fitted


def _fit(job: Job, fitter: Fitter) -> None:
    model, layout = job.model, job.model.base.architecture
    done = job.ranks.from_first(lambda: len(list(job.work.folder.glob(_piece("model.layers.*")))))
    job.phases(phase := job.resumed("quantizing", done), 0)

    table, ids = packed((_saved(job, EMBEDDING) or _keep(job, fitter.embedding()))[EMBEDDING]), job.ids[job.own]
    streams = Streams([table.floats(x).to(model.device) * model.input_scale for x in batches(ids)], model.embed(ids))
    del table
    for index in range(len(layout.blocks)):
        block = model.block(index, quick=True)
        if fitted := _saved(job, prefix := f"model.layers.{index}."):
            dense = [model.run(block, x) for x in streams.dense]
            install(block, {name.removeprefix(prefix): x for name, x in fitted.items()})
        else:
            fitted, dense = fitter.block(index, block, streams)
            _keep(job, fitted)
            job.phases(phase, (index + 1 - done) / max(1, len(layout.blocks) - done))
        if index < len(layout.blocks) - layout.tied:  # a tied head has no use for the last block's output
            streams = Streams([model.run(block, x) for x in streams.ours], dense)
    if not layout.tied and not _saved(job, HEAD):
        _keep(job, fitter.head(streams))


@torch.no_grad()
def quantize(
    base_model: str | Path,
    output: str | Path,
    settings: Settings | None = None,
    *,
    calibration_file: str | Path | None = None,
    device: str | None = None,
    max_context: int | None = None,
    overwrite: bool = False,
    phases: Phases = lambda phase, done: None,
    progress: Progress | None = None,
) -> Summary:
    """Writes a checkpoint. Until then its work is in `OUTPUT.partial`, from which the same call goes on."""
    settings, base = settings or Settings(), open_source(base_model, max_context=max_context)
    layout = base.architecture
    spare_bytes(layout, settings.bits)  # which refuses a size out of reach
    if (ranks := join_ranks(PATIENCE).size) > settings.samples:
        raise BadInput(f"each of the {ranks} ranks needs a sample of its own; raise --samples")
    with calibrated_job(base, settings, calibration_file, {CHECKPOINT: output}, device, overwrite, phases) as job:
        if (weighing := job.ranks.from_first(partial(job.work.saved, "moments.pt"))) is None:
            found = weigh(job)
            weighing = job.ranks.from_first(partial(job.work.kept, "moments.pt", lambda: found))
        _fit(job, Fitter(job, weighing, share_bits(layout, weighing["sensitivities"], settings.bits)))

        def read(name: str, *shape: int) -> Packed:
            return packed({part: x.clone() for part, x in job.work.saved(_piece(name))[name].items()})  # type: ignore[index]

        source = base.with_layers({name: partial(read, name) for name in coded_layers(layout)})
        return job.ranks.from_first(partial(job.write, source, 16, progress))
