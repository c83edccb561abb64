"""The folder in which a compression or a fine-tuning keeps what it has finished, so that a killed run can go on."""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...sparse_ops import BadInput
from ..legacy import read_factors, write_factors
from ..pickles import read_pickle, write_pickle
from ..staging import staged_file, staged_folder
from .fitting import Factors

JOB = "job.pt"


class Workspace:
    def __init__(self, output: Path) -> None:
        self.folder = output.resolve().with_name(f"{output.resolve().name}.partial")
        self.factors = self.folder / "factors"

    def open(self, job: dict[str, Any], overwrite: bool) -> None:
        """`job` is all that the factors depend on."""
        if (self.folder / JOB).exists():
            earlier = read_pickle(self.folder / JOB)
            changed = [key for key in job if earlier.get(key) != job[key]]
            if changed and not overwrite:
                raise BadInput(
                    f"{self.folder} holds an unfinished run with another {changed[0]}; "
                    "repeat its options to go on, or pass --overwrite to start again"
                )
            if changed:
                self.remove()
        elif any(self.folder.glob("[!.]*")):
            raise BadInput(f"{self.folder} is in the way: unfinished work is kept under that name")
        self.kept(JOB, lambda: job)

    def saved(self, name: str) -> Any | None:
        return read_pickle(self.folder / name) if (self.folder / name).exists() else None

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        if self.saved(name) is None:
            value = compute()
            with staged_file(self.folder / name, overwrite=False) as path:
                write_pickle(path, value)
        return self.saved(name)

    def has_block(self, index: int) -> bool:
        return (self.factors / str(index)).exists()

    def read_block(self, index: int, shapes: dict[str, tuple[int, int]]) -> Factors:
        return {name: read_factors(self.factors / str(index) / name, *shape).dense() for name, shape in shapes.items()}

    def write_block(self, index: int, factors: Factors) -> None:
        with staged_folder(self.factors / str(index), False, ("*",)) as folder:
            for name, (a, b) in factors.items():
                write_factors(folder / name, a, b)

    def remove(self) -> None:
        """It goes by one rename, so that half of it is never taken for a run to go on with."""
        shutil.rmtree(self.folder.rename(self.folder.with_name(f".samebits-partial-{uuid.uuid4().hex[:8]}")))
