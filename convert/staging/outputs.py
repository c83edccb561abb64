"""Staged files and folders. Each is checked when the work begins, and again at the moment of writing."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from ...sparse_ops import BadInput
from ...sparse_ops.errors import naming_full_disks
from .claims import claim, scratch_beside
from .inputs import refuse_inputs
from .kinds import KINDS, Kind, matching
from .records import earlier_files, record_name, write_record
from .switching import INNER, SCRATCH, files_in, is_inside, switch, sync

Place = tuple[Path, tuple[str, ...]]  # an output, and patterns for what it may come to hold

_places: ContextVar[tuple[Place, ...]] = ContextVar("samebits_outputs", default=())


def _path(given: str | Path) -> Path:
    if given == "":  # an unset shell variable, which Path would read as "."
        raise BadInput("the output's path is empty")
    return Path(os.path.expanduser(given))


def _resolved_file(path: Path) -> Path:
    """A link is replaced itself, not what it leads to."""
    return Path(os.path.realpath(path.parent), path.name)


def _covers(place: Place, path: Path) -> bool:
    output, patterns = place
    if not path.is_relative_to(output):
        return False
    inner = Path("/", path.relative_to(output))
    ways = [x for x in (inner, *inner.parents) if x.name]
    return path == output or any(x.match(f"/{pattern}") for x in ways for pattern in patterns)


def _refuse_other_outputs(place: Place) -> None:
    for other in _places.get():
        if _covers(other, place[0]) or _covers(place, other[0]):
            clash = "is given for two outputs" if other[0] == place[0] else f"and {other[0]} would share files"
            raise BadInput(f"{place[0]} {clash}; each output needs a place of its own")


@contextmanager
def reserved(path: Path, patterns: tuple[str, ...]) -> Iterator[None]:
    """Inside, no other output may be `path`, or one of the `patterns` in it."""
    _refuse_other_outputs((path, patterns))
    token = _places.set((*_places.get(), (path, patterns)))
    try:
        with naming_full_disks():
            yield
    finally:
        _places.reset(token)


def _exists(target: Path) -> BadInput:
    return BadInput(f"{target} already exists; choose another output, or pass --overwrite")


def _is_standard_stream(path: Path) -> bool:
    for descriptor in range(3):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return True
    return False


def _check_file(target: Path, overwrite: bool) -> None:
    if target.is_dir():
        raise BadInput(f"{target} is a folder, but the output is a file")
    if target.exists() and (not target.is_file() or _is_standard_stream(target)):
        raise BadInput(f"{target} is a device, a pipe, a socket or a standard stream; the output must be a plain file")
    refuse_inputs(target)
    if os.path.lexists(target) and not overwrite:
        raise _exists(target)


def check_file(target: str | Path, overwrite: bool) -> None:
    """What `staged_file` checks, for a file that may never be written."""
    _check_file(target := _path(target), overwrite)
    _refuse_other_outputs((_resolved_file(target), ("*",)))


@contextmanager
def staged_file(
    target: str | Path, overwrite: bool, companions: Callable[[Path], set[str]] = lambda target: set()
) -> Iterator[Path]:
    """Yields a path, and if that is written and nothing is raised, moves it to `target`.

    Files that are written beside the path arrive in the same step, and an earlier output's `companions` leave in it.
    """
    _check_file(target := _path(target), overwrite)
    place = _resolved_file(target)
    with reserved(place, ("*",)), claim(scratch_beside(place), target) as scratch:
        (new := scratch / "new").mkdir()
        yield new / place.name
        if not (arriving := files_in(new)):
            return
        sync(new)
        _check_file(place, overwrite)
        old = {place.name, *companions(place)} if os.path.lexists(place) else set()
        for name in sorted(arriving - old):
            if os.path.lexists(place.with_name(name)):
                raise BadInput(f"{target.with_name(name)} is in the way, and is no part of an earlier {target.name}")
        refuse_inputs(*map(place.with_name, old))
        if place.is_file():
            shutil.copymode(place, new / place.name)  # a private receipt stays private
        if len(old | arriving) > 1:
            switch(scratch, old)
        else:
            (new / place.name).replace(place)


def _check_folder(target: Path, overwrite: bool, kind: Kind, arriving: set[str]) -> tuple[set[str], set[str]]:
    """The files that leave, and those of an earlier output that stay."""
    if os.path.lexists(target) and not target.is_dir():
        raise BadInput(f"{target} is a file, but the output is a folder")
    refuse_inputs(target)

    def named(patterns: tuple[str, ...]) -> set[str]:
        return {str(path.relative_to(target)) for path in matching(target, patterns)}

    earlier, kept = earlier_files(target, kind), named(kind.keeps)
    leaving = (earlier | named(kind.claims)) - kept
    # A file that merely stays would become a part of the new output, as a chat template would.
    in_the_way = named(kind.parts) - kept | {name for name in arriving if os.path.lexists(target / name)}
    for name in arriving:
        ways = (str(x) for x in Path(name).parents[:-1] if os.path.lexists(target / x))
        in_the_way |= {x for x in ways if not (target / x).is_dir() or not is_inside(target, f"{x}/_")}
    if foreign := sorted(in_the_way - leaving):
        other = next((x for x in KINDS if x.name != kind.name and foreign[0] in earlier_files(target, x)), None)
        if other:
            raise BadInput(f"{target} holds {other.title}, not {kind.title}; choose another output")
        raise BadInput(
            f"{target} holds {foreign[0]}, which is not known to be a part of {kind.title}. --overwrite replaces only "
            "what samebits wrote: move it away, or choose another output"
        )
    refuse_inputs(*(target / name for name in sorted(leaving)))
    if leaving - {record_name(kind)} and not overwrite:
        raise _exists(target)
    return leaving, earlier & kept


def _is_empty(folder: Path) -> bool:
    records = set(map(record_name, KINDS))
    return all(x.name.startswith(SCRATCH) or x.name in records for x in folder.iterdir())


@contextmanager
def staged_folder(target: str | Path, overwrite: bool, kind: Kind) -> Iterator[Path]:
    """Yields a folder to fill. If nothing is raised, its files take the place of an earlier output's in `target`."""
    place = Path(os.path.realpath(target := _path(target)))
    with ExitStack() as held:
        held.enter_context(reserved(place, kind.parts))
        existed = place.is_dir()
        # A new folder must not show before it is whole. An old one may be all that we can write to.
        if not existed or (place.name and scratch_beside(place).exists()):
            scratch = held.enter_context(claim(scratch_beside(place), target))
        if existed:
            scratch = held.enter_context(claim(place / INNER, target))
            refuse_inputs(target)
            if not overwrite and not _is_empty(place):
                raise _exists(target)
        _check_folder(target, overwrite, kind, set())
        (new := scratch / "new").mkdir()
        yield new

        if not existed and place.is_dir():
            scratch = held.enter_context(claim(place / INNER, target))
            new = new.rename(scratch / "new")
        arriving = files_in(new)
        leaving, staying = _check_folder(place, overwrite, kind, arriving)
        write_record(new, kind, {name: new / name for name in arriving} | {name: place / name for name in staying})
        sync(new)
        if place.is_dir():
            switch(scratch, leaving)
        else:
            new.rename(place)


def remove_output(folder: Path, kind: Kind) -> None:
    """Its own files, in one step, and then the folder if nothing else is in it."""
    with claim(folder / INNER, folder) as scratch:
        switch(scratch, earlier_files(folder, kind))
    with suppress(OSError):
        folder.rmdir()
