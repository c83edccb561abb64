"""Says where a run left the dense reference, and saves what is needed to see it again."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..convert.staging import check_file, staged_file
from ..convert.staging.kinds import shows
from ..sparse_ops import BadInput, Reference
from .guard.compare import Difference, first_difference, snapshot
from .guard.tracing import first_divergence, tracing
from .runners import Runner, model_logits

WHOLE = "the whole model"


@dataclass(frozen=True)
class Divergence:
    runner: str
    module: str
    difference: Difference | None  # None where only hashes were compared
    reproducer: str

    def __str__(self) -> str:
        detail = f": {self.difference}" if self.difference else ""
        return f"{self.runner} first differs at {self.module}{detail}; its inputs are in {self.reproducer}"


def _is_reproducer(path: Path) -> bool:
    return shows(lambda x: "expected" in (file := safe_open(x, "pt")).keys() and file.metadata()["module"], path)  # noqa: SIM118


def check_reproducers(path: Path, overwrite: bool) -> None:
    """Before the runs: `path`, and the numbered files beside it that further differing runs would write."""
    numbered = re.compile(rf"{re.escape(path.stem)}-\d+{re.escape(path.suffix)}")
    for file in (path, *(x for x in path.parent.glob("*") if numbered.fullmatch(x.name))):
        check_file(file, overwrite)
        if file.exists() and not _is_reproducer(file):
            raise BadInput(f"{file} is not an earlier reproducer, so it is not replaced; choose another --reproducer")


def save_reproducer(
    model: SamebitsForCausalLM, ids: Tensor, module: str, path: Path | None, actual: Tensor | None = None
) -> str:
    """The module's tensor arguments in the reference run as `input.0`, …, and its output there as `expected`."""
    tensors: dict[str, Tensor] = {}

    def note(_: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensors.update({f"input.{i}": x for i, x in enumerate(inputs) if isinstance(x, Tensor)}, expected=output)

    if module == WHOLE:
        note(model, (ids,), model_logits(model, Reference(), ids))
    else:
        with model.get_submodule(module).register_forward_hook(note):
            model_logits(model, Reference(), ids)
    tensors |= {} if actual is None else {"actual": actual}
    content = save({name: x.cpu().contiguous().clone() for name, x in tensors.items()}, {"module": module})
    path = path or Path(tempfile.mkdtemp(prefix="samebits-"), "reproducer.safetensors")
    with staged_file(path, overwrite=_is_reproducer(path)) as staged:
        staged.write_bytes(content)
    return str(path)


def find_divergence(
    model: SamebitsForCausalLM, runner: Runner, ids: Tensor, logits: Tensor, reproducer: Path | None
) -> Divergence:
    """`logits` are the runner's. A fault that goes away when the modules are watched is put to the whole model."""
    with tracing(model) as expected:
        reference = model_logits(model, Reference(), ids)
    actual = runner.trace(ids)
    module, difference = first_divergence(expected, actual) or (
        WHOLE,
        first_difference(snapshot(reference), snapshot(logits)),
    )
    output = logits if module == WHOLE else actual[module][""]
    return Divergence(runner.name, module, difference, save_reproducer(model, ids, module, reproducer, output))
