"""A whole fine-tuning: a checkpoint and a text in, a checkpoint and its receipt out."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...sparse_ops import BadInput, arithmetic
from ...sparse_ops.devices import find_device
from ...sparse_ops.errors import about
from ...sparse_ops.general.kernels import check_subnormals
from ...sparse_ops.general.versions import general_version
from ..calibration.workspace import Workspace
from ..checkpoint.assemble import named_tensors
from ..checkpoint.layout import check_context
from ..checkpoint.writing import write_checkpoint
from ..digest import tensor_digest, tensors_digest
from ..hf import SamebitsForCausalLM, build_model, load_model
from ..hub import load_tokenizer
from ..sources import open_source
from ..staging import reading, staged_folder
from ..staging.kinds import CHECKPOINT, TUNED_MODEL
from ..text.documents import file_ids
from .receipt import NAME, TrainingReceipt
from .settings import Settings
from .trainer import Trainer

STATE = "state.pt"

Progress = Callable[[int, float], None]  # a finished step, counted from 1, and its loss


def _token_ids(tokenizer: Any, text: Path, model: SamebitsForCausalLM, settings: Settings) -> Tensor:
    check_context(model.config, settings.context)
    ids, needed = file_ids(tokenizer, text, model.config.vocab_size), settings.batch * settings.context + 1
    if len(ids) < needed:
        found = f"has only {len(ids)} tokens" if len(ids) else "is empty"
        raise BadInput(f"{text} {found}, and one step takes {needed}; give more text, or lower --batch or --context")
    return ids


def _teacher(base_model: str | Path, student: SamebitsForCausalLM, settings: Settings) -> SamebitsForCausalLM:
    """Converted, so that its probabilities are exact too."""
    base = open_source(base_model).like(student.config)
    base.check_vocabulary(str(student.config.name_or_path), student.config.vocab_size)
    check_context(base.config, settings.context)
    return build_model(base)


def _resume(work: Workspace, trainer: Trainer, record: TrainingReceipt) -> None:
    if (state := work.saved(STATE)) is not None:
        trainer.restore(state)
        record.steps = state["steps"]
        if tensors_digest(trainer.values) != record.steps[-1]["weights_hash"]:
            raise BadInput(f"{work.folder / STATE} is damaged; delete it to start again")


def _write(folder: Path, trainer: Trainer, tokenizer: Any) -> str:
    tensors = trainer.tensors()
    tokenizer.save_pretrained(folder)
    write_checkpoint(folder, trainer.model.config, trainer.model.generation_config, [tensors], {})
    return tensors_digest(tensors)


def _divergence(trainer: Trainer, loss: float, gradient: float = 0.0) -> str | None:
    if not (math.isfinite(loss) and math.isfinite(gradient)):
        return f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite"
    if any(len(x) and not float(x.detach().abs().max()) <= arithmetic.MAX_VALUE for x in trainer.values.values()):
        return "a weight is beyond 2^50"
    return None


def _train(
    trainer: Trainer,
    tokenizer: Any,
    record: TrainingReceipt,
    work: Workspace,
    save_every: int,
    finished: Progress,
) -> None:
    """From the step that `record` has reached."""
    good: dict[str, Tensor] | None = None  # the last values whose loss was finite

    def stop_unless_finite(step: int, *measures: float) -> None:
        if not (cause := _divergence(trainer, *measures)):
            return
        if good is None:
            raise BadInput(f"{cause} before any update; nothing has been changed")
        trainer.set_values(good)
        with staged_folder(last_good := work.last_good(), True, CHECKPOINT) as folder:
            _write(folder, trainer, tokenizer)
        raise BadInput(
            f"{cause} after step {step}; lower --learning_rate. "
            f"The model before that step is the checkpoint {last_good}"
        )

    for step in range(first := len(record.steps), steps := record.settings.steps):
        loss, gradient = trainer.differentiate(step)
        stop_unless_finite(step, loss, gradient)
        if step > first and step % save_every == 0:  # only now are these weights known to be good
            work.save(STATE, trainer.state() | {"steps": record.steps})
        good = trainer.copy_values()
        trainer.update(step)
        record.steps.append({"loss": loss, "weights_hash": tensors_digest(trainer.values)})
        finished(step + 1, loss)
    with torch.no_grad():
        stop_unless_finite(steps, float(trainer.loss(steps)))


def finetune(
    checkpoint: str | Path,
    text: str | Path,
    output: str | Path,
    settings: Settings | None = None,
    *,
    base_model: str | Path | None = None,
    device: str = "cpu",
    save_every: int = 10,
    replay: TrainingReceipt | None = None,
    overwrite: bool = False,
    progress: Progress = lambda step, loss: None,
) -> TrainingReceipt:
    """Writes a checkpoint with its receipt. Until then its state is in `OUTPUT.partial`, where the same call goes on.

    With `base_model` it learns that model's probabilities on the text, rather than the text. With `replay` it raises
    `Differs` as soon as anything is not as that receipt says.
    """
    settings, work = settings or (replay.settings if replay else Settings()), Workspace(output)
    version = None if replay is None else replay.general_arithmetic_version

    def check() -> None:
        if replay:
            record.check_against(replay)

    def finished(step: int, loss: float) -> None:
        check()
        progress(step, loss)

    with reading(checkpoint, text, base_model), work.held(), general_version(version):
        with staged_folder(output, overwrite, TUNED_MODEL) as folder:
            check_subnormals()
            where, model, tokenizer = find_device(device), load_model(checkpoint), load_tokenizer(Path(checkpoint))
            ids = _token_ids(tokenizer, Path(text), model, settings)
            teacher = None if base_model is None else _teacher(base_model, model, settings)
            teacher_hash = None if teacher is None else tensors_digest(named_tensors(teacher))
            record = TrainingReceipt(settings, tensors_digest(named_tensors(model)), tensor_digest(ids), teacher_hash)
            check()
            with about(checkpoint):
                trainer = Trainer(model, None if teacher is None else teacher.to(where), ids, settings, where)
            work.open(record.job, overwrite)
            _resume(work, trainer, record)
            _train(trainer, tokenizer, record, work, save_every, finished)
            record.output_hash = _write(folder, trainer, tokenizer)
            check()
            record.write(folder / NAME)
        work.clear(overwrite)
    return record
