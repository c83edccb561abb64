"""The folder in which a long run keeps what it has finished, so that a killed run can go on."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from zipfile import BadZipFile, ZipFile

from ...sparse_ops import BadInput
from ..pickles import read_pickle, write_pickle
from ..staging.claims import claim
from ..staging.inputs import is_input
from ..staging.kinds import CHECKPOINT
from ..staging.outputs import remove_output, reserved
from ..staging.switching import INNER, sync

JOB, LAST_GOOD = "job.pt", "last-good"
# The job goes last, so that half of a run's pieces are never taken for another's.
PIECES = ("tokens.pt", "moments.pt", "state.pt", "factors", "layers", JOB)


def _difference(key: str, earlier: Any) -> str:
    if key not in earlier:
        return "of another command"
    return f"whose {key} was {earlier[key]}" if type(earlier[key]) in (int, float) else f"with another {key}"


class Workspace:
    def __init__(self, output: str | Path) -> None:
        self.folder = Path(f"{os.path.realpath(os.path.expanduser(output))}.partial")
        self.scratch = self.folder / INNER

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
                    f"{self.folder} holds an unfinished run {_difference(changed[0], earlier)}; "
                    "repeat its options to go on, or pass --overwrite to start again"
                )
            self.clear(overwrite)
        self._check_pieces()
        self.kept(JOB, lambda: job)

    def _check_pieces(self) -> None:
        """torch does not read the checksums that it writes."""
        for piece in (self.folder / name for name in PIECES):
            for path in filter(Path.is_file, (piece, *piece.rglob("*"))):
                with suppress(BadZipFile), ZipFile(path) as archive:
                    if archive.testzip() is None:
                        continue
                if not path.name.startswith("."):
                    raise BadInput(f"{path} is damaged; delete {self.folder} to start again")

    @contextmanager
    def piece(self, name: str) -> Iterator[Path]:
        """A path to write, which appears under `name` only once it is whole."""
        assert Path(name).parts[0] in PIECES
        path = self.folder / name
        (staged := self.scratch / "piece").mkdir(exist_ok=True)
        yield staged / path.name
        sync(staged)
        path.parent.mkdir(exist_ok=True)
        (staged / path.name).replace(path)

    def saved(self, name: str) -> Any | None:
        return read_pickle(self.folder / name) if (self.folder / name).exists() else None

    def save(self, name: str, value: Any) -> None:
        with self.piece(name) as path:
            write_pickle(path, value)

    def kept(self, name: str, compute: Callable[[], Any]) -> Any:
        if self.saved(name) is None:
            self.save(name, compute())
        return self.saved(name)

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
