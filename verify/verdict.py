"""Runs a model every way there is, and says whether the bytes agree."""

import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..convert.building import LayerReport
from ..sparse_ops import BadInput
from .divergence import Divergence
from .hashes import get_hash
from .quality import Agreement
from .receipts.kinds import GraphReceipt, Receipt
from .runners import Inputs, Outputs, Runner

Status = Callable[[str], None]


@dataclass(frozen=True)
class Run:
    runner: str
    device: str
    kernel: str
    hash: str | None  # None if it failed
    seconds: float


@dataclass(frozen=True)
class Subject:
    """What some runs are given, and how their outputs are judged."""

    inputs: Inputs
    locate: Callable[[Runner, Outputs], str]  # for a run that differs: where, as the end of a sentence
    digest: Callable[[Outputs], str] = lambda outputs: get_hash(outputs[0])
    may_be_infinite: bool = False
    is_shared: bool = False  # by several ranks, which a failure would leave out of step


@dataclass
class Verdict:
    world_size: int = 1
    model_hash: str | None = None
    input_hash: str | None = None
    output_hash: str | None = None  # the dense reference's
    prompt: str | None = None
    runs: list[Run] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    divergences: list[Divergence] = field(default_factory=list)
    differs: str | None = None  # from a receipt: model, input or computation
    not_compared: list[str] = field(default_factory=list)  # the parts of a receipt that no replay can check
    quality: Agreement | None = None
    layers: list[LayerReport] = field(default_factory=list)
    runtime_error: float | None = None  # for an ONNX model: ONNX Runtime's distance, over the norm of its outputs
    runtime_note: str | None = None  # why there is none
    receipt: Receipt | GraphReceipt | None = None
    reproducer: Path | None = None  # where one would go
    expected: str | None = None  # the hash of all the reference's outputs

    @property
    def ok(self) -> bool:
        return bool(self.runs) and not self.problems

    def as_json(self) -> dict[str, Any]:
        content = asdict(replace(self, layers=[], receipt=None))
        shown = (key for key in content if key not in ("layers", "receipt", "reproducer", "expected"))
        return {"ok": self.ok} | {"partings" if key == "divergences" else key: content[key] for key in shown}

    def add_runs(self, subject: Subject, runners: Iterable[Runner], status: Status) -> Outputs | None:
        """The very first run is the reference. It gives the last run's outputs, unless that failed."""
        outputs = None
        for runner in runners:
            status(runner.name)
            label, start, outputs = f"{runner.name} on {runner.device}", time.perf_counter(), None
            try:
                outputs, kernel = runner.run(subject.inputs)
            except Exception as error:  # a run that did not happen is a failure, and the others still tell something
                if (isinstance(error, BadInput) and not self.runs) or subject.is_shared:
                    raise
                self.problems.append(f"{label} failed: {type(error).__name__}: {' '.join(str(error).split())}")
                self.runs.append(Run(runner.name, runner.device, "did not run", None, time.perf_counter() - start))
                continue
            seconds, digest = time.perf_counter() - start, subject.digest(outputs)
            self.runs.append(Run(runner.name, runner.device, kernel, digest, seconds))
            whole = digest if len(outputs) == 1 else get_hash(outputs)
            if self.expected is None:
                self.output_hash, self.expected = digest, whole
                if any((y.isnan() if subject.may_be_infinite else ~y.isfinite()).any() for y in outputs):
                    found = "NaN" if subject.may_be_infinite else "NaN or infinity"
                    self.problems.append(f"{label} gave {found}, on whose bits runtimes need not agree")
            elif whole != self.expected:
                self.problems.append(f"{label} differs from the {self.runs[0].runner}{subject.locate(runner, outputs)}")
        return outputs

    def expect(self, output_hash: str | None) -> None:
        if output_hash not in (None, self.output_hash):
            self.problems.append(f"the output hash is not the expected '{output_hash}'")
