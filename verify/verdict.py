"""Runs a model every way there is, and says whether the bytes agree."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..convert.assemble import named_tensors
from ..convert.base import BaseModel
from ..convert.conversion import locate_factors
from ..convert.hf import build_model, load_model
from ..convert.onnx import export_onnx, find_difference, onnx_path
from ..sparse_ops import BadInput, Damaged
from . import inputs
from .hashes import get_hash
from .quality import Agreement, agreement, stock_model
from .runners import Runner, onnx_runners, reference_logits, torch_runners


@dataclass(frozen=True)
class Run:
    runner: str
    device: str
    kernel: str
    hash: str | None  # None if it failed
    seconds: float


@dataclass
class Verdict:
    world_size: int = 1
    model_hash: str | None = None
    input_hash: str | None = None
    output_hash: str | None = None  # the dense reference's
    runs: list[Run] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    quality: Agreement | None = None

    @property
    def ok(self) -> bool:
        return bool(self.runs) and not self.problems

    def add_runs(self, runners: Iterable[Runner], ids: Tensor, status: Callable[[str], None]) -> None:
        for runner in runners:
            status(runner.name)
            label, start, digest, kernel = f"{runner.name} on {runner.device}", time.perf_counter(), None, "did not run"
            try:
                logits, kernel = runner.run(ids)
            except BadInput:
                raise
            except Exception as error:  # a run that did not happen is a failure, and the others still tell something
                self.problems.append(f"{label} failed: {type(error).__name__}: {error}")
            else:
                digest = get_hash(logits)
                self.output_hash = self.output_hash or digest
                if not logits.isfinite().all():
                    self.problems.append(f"{label} gave NaN or infinity, which runtimes need not spread alike")
                elif digest != self.output_hash:
                    self.problems.append(f"{label} differs from the dense reference")
            self.runs.append(Run(runner.name, runner.device, kernel, digest, time.perf_counter() - start))


def _first_different_tensor(ours: SamebitsForCausalLM, theirs: SamebitsForCausalLM) -> str | None:
    a, b = ({name: get_hash(x) for name, x in named_tensors(model).items()} for model in (ours, theirs))
    return min((name for name in a | b if a.get(name) != b.get(name)), default=None)


def _check_sources(
    verdict: Verdict,
    model: SamebitsForCausalLM,
    base: BaseModel,
    tensors_path: str | Path | None,
    ids: Tensor,
    status: Callable[[str], None],
) -> None:
    status("rebuilding from the sources")
    rebuilt = build_model(base, tensors_path, model.model.embed_tokens.matrix.bits)
    if name := _first_different_tensor(model, rebuilt):
        verdict.problems.append(f"the checkpoint is not what the sources convert to: {name} differs")
    if rebuilt.config.vocab_size != model.config.vocab_size:
        return
    verdict.add_runs(
        [Runner("dense reference, from the sources", "cpu", partial(reference_logits, rebuilt, "cpu"))], ids, status
    )
    del rebuilt
    status("stock float32 transformers")
    stock = stock_model(base, locate_factors(base, tensors_path))
    verdict.quality = agreement(model(ids, use_cache=False).logits, stock(ids, use_cache=False).logits)


def verify_checkpoint(
    checkpoint: str | Path,
    *,
    onnx: str | Path | None = None,
    prompt: str | None = None,
    tokens: int | None = None,
    seed: int = 0,
    expect: str | None = None,
    base_model: str | Path | None = None,
    tensors_path: str | Path | None = None,
    status: Callable[[str], None] = lambda _: None,
) -> Verdict:
    """Without `onnx` it exports to a temporary folder. `tokens` cuts the prompt short, or counts the seeded ids."""
    if tensors_path is not None and base_model is None:
        raise BadInput("--tensors_path needs --base_model")
    exported = None if onnx is None else onnx_path(onnx)
    base = None if base_model is None else BaseModel.open(base_model)
    status("loading")
    try:
        model = load_model(checkpoint)
    except Damaged as error:
        return Verdict(problems=[str(error)])
    if prompt is None:
        ids = inputs.seeded_ids(model.config.vocab_size, tokens or inputs.SEEDED_TOKENS, seed)
    else:
        ids = inputs.tokenise(checkpoint, prompt)[:, :tokens]

    verdict = Verdict(model_hash=get_hash(model), input_hash=get_hash(ids))
    verdict.add_runs(torch_runners(model), ids, status)
    with ExitStack() as temporary:
        status("exporting to ONNX" if exported is None else "comparing the ONNX file with the checkpoint")
        if exported is None:
            exported = export_onnx(model, temporary.enter_context(TemporaryDirectory(prefix="samebits-")))
        elif difference := find_difference(exported, model):
            verdict.problems.append(f"{exported} is not the export of this checkpoint: {difference}")
        verdict.add_runs(onnx_runners(exported), ids, status)
    if base is not None:
        _check_sources(verdict, model, base, tensors_path, ids, status)
    if expect is not None and verdict.output_hash != expect.strip().lower():
        verdict.problems.append(f"the output hash is not the expected '{expect}'")
    return verdict
