"""The folder in which a compression or a fine-tuning keeps what it has finished, so that a killed run can go on."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from ...sparse_ops import BadInput
from ..pickles import read_pickle, write_pickle
from ..sources.factor_files import read_factors, write_factors
from ..staging.claims import claim
from ..staging.inputs import is_input
from ..staging.kinds import CHECKPOINT
from ..staging.outputs import remove_output, reserved
from ..staging.switching import INNER, sync
from .fitting import Factors

JOB, LAST_GOOD = "job.pt", "last-good"
# The job goes last, so that half of a run's pieces are never taken for another's.
PIECES = ("tokens.pt", "moments.pt", "state.pt", "factors", JOB)


class Workspace:
    def __init__(self, output: str | Path) -> None:
        self.folder = Path(f"{os.path.realpath(os.path.expanduser(output))}.partial")
        self.factors, self.scratch = self.folder / "factors", self.folder / INNER

    @contextmanager
    def held(self) -> Iterator[None]:
        """Inside, no other run can use it."""
        with reserved(self.folder, PIECES), claim(self.scratch, self.folder):
            yield
        if not any(self.folder.glob("*")) and self.folder.is_dir():
            self.folder.rmdir()

    def open(self, job: dict[str, Any], overwrite: bool) -> None:
        """`job` is all that the result depends on."""
        if (earlier := self.saved(JOB)) is not None and not (isinstance(earlier, dict) and "base model" in earlier):
            raise BadInput(f"{self.folder} is in the way: its {JOB} is not an unfinished run's")
        if earlier is None and (present := [name for name in PIECES if os.path.lexists(self.folder / name)]):
            raise BadInput(f"{self.folder / present[0]} is in the way: unfinished work is kept under that name")
        if changed := [key for key in job if earlier is not None and earlier.get(key) != job[key]]:
            if not overwrite:
                raise BadInput(
                    f"{self.folder} holds an unfinished run with another {changed[0]}; "
                    "repeat its options to go on, or pass --overwrite to start again"
                )
            self.clear(overwrite)
        self.kept(JOB, lambda: job)

    @contextmanager
    def _piece(self, path: Path) -> Iterator[Path]:
        (staged := self.scratch / "piece").mkdir(exist_ok=True)
        yield staged / path.name
        sync(staged)
        path.parent.mkdir(exist_ok=True)
        (staged / path.name).replace(path)

    def saved(self, name: str) -> Any | None:
        return read_pickle(self.folder / name) if (self.folder / name).exists() else None

    def save(self, name: str, value: Any) -> None:
        assert name in PIECES
        with self._piece(self.folder / name) as path:
            write_pickle(path, value)

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        if self.saved(name) is None:
            self.save(name, compute())
        return self.saved(name)

    def has_block(self, index: int) -> bool:
        return (self.factors / str(index)).exists()

    def read_block(self, index: int, shapes: dict[str, tuple[int, int]]) -> Factors:
        return {name: read_factors(self.factors / str(index) / name, *shape).dense() for name, shape in shapes.items()}

    def write_block(self, index: int, factors: Factors) -> None:
        with self._piece(self.factors / str(index)) as folder:
            for name, (a, b) in factors.items():
                write_factors(folder / name, a, b)

    def last_good(self) -> Path:
        """Where to leave the last sound model of a run that diverges. It may have started from an earlier one."""
        names = (f"{LAST_GOOD}-{number}" if number > 1 else LAST_GOOD for number in count(1))
        return next(self.folder / name for name in names if not is_input(self.folder / name))

    def clear(self, overwrite: bool) -> None:
        """Removes a run's pieces, each by one rename. Last good models go only if asked, and never an input."""
        for folder in self.folder.glob(f"{LAST_GOOD}*") if overwrite else ():
            if folder.name.removeprefix(LAST_GOOD).lstrip("-0123456789") == "" and not is_input(folder):
                remove_output(folder, CHECKPOINT)
        gone = Path(mkdtemp(dir=self.scratch))
        for name in PIECES:
            if (self.folder / name).exists():
                (self.folder / name).rename(gone / name)
        shutil.rmtree(gone)
