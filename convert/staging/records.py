"""An output folder's list of its own files, which says what `--overwrite` may remove."""

import hashlib
import json
from pathlib import Path

from .kinds import Kind, shows
from .switching import is_inside

PIECES, PIECE_BYTES = 16, 2**16


def record_name(kind: Kind) -> str:
    return f".samebits-{kind.name}.json"


def _fingerprint(path: Path) -> str:
    """Of its size and of evenly spaced pieces: it tells another file from this one, at a cost that does not grow."""
    size = path.stat().st_size
    digest = hashlib.sha256(f"{size}\n".encode())
    with path.open("rb") as stream:
        for start in range(0, size, max(PIECE_BYTES, size // PIECES)):
            stream.seek(start)
            digest.update(stream.read(PIECE_BYTES))
    return digest.hexdigest()[:16]


def write_record(folder: Path, kind: Kind, files: dict[str, Path]) -> None:
    """`files` are where each name's content is now."""
    content = {"files": {name: _fingerprint(path) for name, path in sorted(files.items())}}
    (folder / record_name(kind)).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def earlier_files(folder: Path, kind: Kind) -> set[str]:
    """What an earlier output of this kind wrote there. A file that has changed since must still look like its part."""

    def recognised() -> set[str]:
        return {str(path.relative_to(folder)) for path in kind.recognise(folder) if path.is_relative_to(folder)}

    record = folder / record_name(kind)
    if shows(lambda x: isinstance(json.loads(x.read_bytes())["files"], dict), record):
        listed = json.loads(record.read_bytes())["files"]
        present = {name for name in listed if is_inside(folder, name) and (folder / name).is_file()}
        changed = {name for name in present if _fingerprint(folder / name) != listed[name]}
        names = present - (changed and changed - recognised())
    else:
        names = {name for name in recognised() if is_inside(folder, name)}
    return {name for name in (*names, record.name) if (folder / name).is_file()}
