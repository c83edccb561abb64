"""Replaces some files of a folder by others in one step, and touches nothing else in it.

A hidden scratch folder inside it holds the `new` files, and hard links to the `old` ones. Each name first becomes a
symbolic link through `current`, which leads to `old`, so that no reader sees a change. One rename then makes `current`
lead to `new`, and the links give way to the files themselves. After a kill, `settle` does that last part.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...sparse_ops import BadInput

SCRATCH = ".samebits-partial-"
INNER = f"{SCRATCH}here"  # the scratch folder of the folder that holds it
BEGUN = "begun"  # exists while the folder may differ from both `old` and `new`


def is_inside(folder: Path, name: str) -> bool:
    """Whether the way to it goes only down, and through no link."""
    path = PurePosixPath(name)
    return (
        not path.is_absolute()
        and ".." not in path.parts
        and not any((folder / x).is_symlink() for x in path.parents[:-1])
    )


def files_in(folder: Path) -> set[str]:
    walk = () if folder.is_symlink() else os.walk(folder)
    return {str(Path(parent, name).relative_to(folder)) for parent, _, names in walk for name in names}


def sync(folder: Path) -> None:
    """A full disk may show only now."""
    for name in files_in(folder):
        with (folder / name).open("rb") as stream:
            os.fsync(stream.fileno())


def prune(folder: Path, name: str) -> None:
    """Removes the folders that the file `name` has left empty."""
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


def _link_text(scratch: Path, name: str) -> str:
    return "../" * name.count("/") + f"{scratch.name}/current/{name}"


def _config_last(names: Collection[str]) -> list[str]:
    """Where files move singly, a model must not load before it is whole."""
    return sorted(names, key=lambda name: (name == "config.json" or name.endswith(".onnx"), name))


def _prepare_links(scratch: Path, old: Collection[str]) -> bool:
    """False on a file system without links, such as FAT, or where the old files are another user's."""
    try:
        for name in old:
            (scratch / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link((scratch.parent / name).resolve(), scratch / "old" / name)
        (scratch / "next").symlink_to("new")
        (scratch / "current").symlink_to("old")
    except OSError:
        return False
    return True


def switch(scratch: Path, old: Collection[str]) -> None:
    """Takes the files named `old` out of the folder that holds `scratch`, and puts those of `scratch/new` in."""
    folder, spare = scratch.parent, scratch / "spare"
    linked = _prepare_links(scratch, old)
    if not linked:
        (scratch / "next").unlink(missing_ok=True)
        (scratch / "next").touch()
    (scratch / BEGUN).touch()
    if linked:
        for name in sorted({*old, *files_in(scratch / "new")}):
            spare.symlink_to(_link_text(scratch, name))
            _move(spare, folder / name)
    else:
        for name in reversed(_config_last(old)):
            (scratch / "old" / name).unlink(missing_ok=True)  # a rename between two links to one file does nothing
            _move(folder / name, scratch / "old" / name)
    (scratch / "next").replace(scratch / "current")
    settle(scratch)


def settle(scratch: Path) -> None:
    """Finishes a switch that came as far as its one step, and undoes any other."""
    if not (scratch / BEGUN).exists():
        return
    folder, spare, linked = scratch.parent, scratch / "spare", (scratch / "current").is_symlink()
    chosen = scratch / ("old" if os.path.lexists(scratch / "next") else "new")
    for name in _config_last(files_in(scratch / "old") | files_in(scratch / "new")):
        path = folder / name
        is_ours = path.is_symlink() and os.readlink(path) == _link_text(scratch, name)
        if not is_inside(folder, name) or (os.path.lexists(path) and not is_ours):
            continue
        if not os.path.lexists(chosen / name):
            path.unlink(missing_ok=True)
            prune(folder, name)
        elif linked:  # `current` stays whole, for `whole_folder`
            spare.unlink(missing_ok=True)
            os.link(chosen / name, spare)
            _move(spare, path)
        else:
            _move(chosen / name, path)
    (scratch / BEGUN).unlink()


def whole_folder(folder: Path) -> Path:
    """For a reader that lists the folder, and would meet links that lead nowhere after a kill during a switch."""
    if not (folder / INNER / BEGUN).exists():
        return folder
    if not (folder / INNER / "current").is_symlink():
        raise BadInput(f"{folder} was being replaced when its writer stopped; run that command again")
    return folder / INNER / "current"
