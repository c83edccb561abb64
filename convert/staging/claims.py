"""One run's hold on a place to write: a lock, and a hidden scratch folder that the next holder clears."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...sparse_ops import BadInput
from .switching import SCRATCH, settle

LOCK = "lock"


def scratch_beside(target: Path) -> Path:
    return target.with_name(SCRATCH + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12])


def _clear(scratch: Path) -> None:
    settle(scratch)
    for entry in scratch.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != LOCK:
            entry.unlink()


@contextmanager
def claim(scratch: Path, target: Path) -> Iterator[Path]:
    """Yields `scratch`, empty. The lock ends with the process, so a killed run is in nobody's way."""
    if scratch.is_symlink():
        raise BadInput(f"{scratch} is in the way: unfinished output is kept under that name")
    missing = [folder for folder in scratch.parents if not folder.exists()]
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(scratch / LOCK).acquire(blocking=False)
        except Timeout:
            raise BadInput(f"another run is writing {target}; wait for it, stop it, or choose another output") from None
        with lock:
            _clear(scratch)
            try:
                yield scratch
            finally:
                with suppress(FileNotFoundError):  # someone has deleted the output's folder
                    _clear(scratch)
                    (scratch / LOCK).unlink()
    finally:
        with suppress(OSError):  # not empty: it holds the output, or another run's work
            for folder in (scratch, *missing):
                folder.rmdir()
