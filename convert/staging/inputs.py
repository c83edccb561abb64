"""What the running command reads, which none of its outputs may replace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from ...sparse_ops import BadInput
from ..hub import gguf_parts
from .kinds import FACTORS, KINDS, external_data

# What a reader looks for in a model's folder, and all that it may open there. A receipt may be kept beside these.
PARTS = ("adapter_*", "finetune.json", *(pattern for kind in KINDS for pattern in kind.parts))
MODEL_FILES = {*PARTS, "*.safetensors", "*.bin", "*.gguf", "*_config.json", *(f"*/{x}" for x in FACTORS)}

_inputs: ContextVar[tuple[Path, ...]] = ContextVar("samebits_inputs", default=())


@contextmanager
def reading(*inputs: str | Path | None) -> Iterator[None]:
    """Inside, an output that would replace one of these files, or a file of one of these models, is refused."""
    token = _inputs.set((*_inputs.get(), *(Path(os.path.expanduser(x)).absolute() for x in inputs if x)))
    try:
        yield
    finally:
        _inputs.reset(token)


def _identities(path: Path) -> set[tuple[int, int]]:
    """Of a link, and of what it leads to."""
    found = set()
    with suppress(OSError):
        for follow in (False, True):
            status = path.stat(follow_symlinks=follow)
            found.add((status.st_dev, status.st_ino))
    return found


def _read() -> set[tuple[int, int]]:
    files = [*_inputs.get(), *(file for source in _inputs.get() for x in MODEL_FILES for file in source.glob(x))]
    files += {file.parent / part for file in files for part in gguf_parts(file.name)} - {*files}
    graphs = [file for file in files if file.suffix.lower() == ".onnx" and file.is_file()]
    files += [graph.parent / name for graph in graphs for name in external_data(graph)]
    return {identity for file in files for identity in _identities(file)}


def is_input(path: Path) -> bool:
    return os.path.lexists(path) and bool(_identities(path) & _read())


def refuse_inputs(*paths: Path) -> None:
    """`paths` are about to be written or removed."""
    read = _read() if any(map(os.path.lexists, paths)) else set()
    given = {identity for source in _inputs.get() for identity in _identities(source)}
    for path in paths:
        if _identities(path) & read:
            raise BadInput(f"{path} is an input of this command, so it cannot be an output too; choose another output")
        if any(x.name.isdigit() and _identities(x.parent) & given for x in path.parents):
            raise BadInput(f"{path} would be read as a layer of the factors around it; choose another output")
        if _identities(path.parent) & given and any(map(path.match, PARTS)):
            raise BadInput(f"{path} would be read as a part of the model in its folder; choose another output")
