"""Output that appears whole or not at all, and replaces nothing unasked."""

import ctypes
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..sparse_ops import BadInput

AT_FDCWD, RENAME_EXCHANGE = -100, 2


@contextmanager
def _scratch_folder(parent: Path) -> Iterator[Path]:
    missing = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    scratch = parent / f".samebits-partial-{uuid.uuid4().hex[:8]}"
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for folder in missing:
            if not any(folder.iterdir()):
                folder.rmdir()


def _sync(path: Path) -> None:
    for file in [path] if path.is_file() else (file for file in path.rglob("*") if file.is_file()):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    done = []
    try:
        for source, destination in moves:
            source.rename(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        raise


def _swap(new: Path, target: Path, leaving: list[Path]) -> bool:
    """Puts `new`, with links to the files that stay, in the place of `target` in one step, if that can be done."""
    target = target.resolve()
    staying = {x for x in target.iterdir() if x.name not in {new.parent.name, *(x.name for x in leaving)}}
    if Path.cwd().is_relative_to(target) or any(x.is_dir() and not x.is_symlink() for x in staying):
        return False  # someone is in it, or has more there than we should move
    beside = target.with_name(new.parent.name)
    try:
        shutil.copytree(new, beside, copy_function=os.link)
        for entry in staying:
            os.link(entry, beside / entry.name, follow_symlinks=False)
        shutil.copystat(target, beside)
        os.chown(beside, target.stat().st_uid, target.stat().st_gid)
        return not ctypes.CDLL(None).renameat2(AT_FDCWD, bytes(beside), AT_FDCWD, bytes(target), RENAME_EXCHANGE)
    except OSError:  # a mount point, a parent that is not ours, or a file system without links
        return False
    finally:
        shutil.rmtree(beside, ignore_errors=True)


def _refusal(target: Path) -> BadInput:
    return BadInput(f"{target} already exists; choose another output, or pass --overwrite")


@contextmanager
def staged_file(target: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a path, and if that is written and nothing is raised, moves it to `target`."""
    if target.is_dir():
        raise BadInput(f"{target} is a folder, but the output is a file")
    if target.exists() and not overwrite:
        raise _refusal(target)
    with _scratch_folder(target.parent) as scratch:
        yield scratch / target.name
        _sync(scratch)
        if (scratch / target.name).exists():
            (scratch / target.name).replace(target)


def check_folder(target: Path, overwrite: bool) -> None:
    if target.exists() and not target.is_dir():
        raise BadInput(f"{target} is a file, but the output is a folder")
    if target.exists() and not overwrite and any(not x.name.startswith(".samebits-partial-") for x in target.iterdir()):
        raise _refusal(target)


@contextmanager
def staged_folder(target: Path, overwrite: bool, owned: tuple[str, ...]) -> Iterator[Path]:
    """Yields a folder to fill, and moves its content to `target` if nothing is raised.

    `owned` are patterns for what an earlier output holds. Anything else in `target` stays, unless the new output has
    the same name. Where the folder cannot be swapped whole, its entries move one by one, and the one that makes it
    look complete, which matches the first pattern, leaves first and arrives last.
    """
    check_folder(target, overwrite)
    with _scratch_folder(target if target.exists() else target.parent) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        yield new
        _sync(new)
        if not target.exists():
            new.rename(target)
            return
        old.mkdir()
        arriving = sorted(new.iterdir(), key=lambda entry: entry.match(owned[0]))
        leaving = [entry for pattern in owned for entry in target.glob(pattern)]
        leaving += [target / entry.name for entry in arriving if os.path.lexists(target / entry.name)]
        if leaving and not overwrite:
            raise _refusal(target)
        if leaving and _swap(new, target, leaving):
            return
        _move_all([(x, old / x.name) for x in dict.fromkeys(leaving)] + [(x, target / x.name) for x in arriving])
