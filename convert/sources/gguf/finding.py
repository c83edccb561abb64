"""Finds the files of a GGUF model."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from ....sparse_ops import BadInput
from ... import hub

NOT_A_MODEL = re.compile(r"^\.|mmproj|imatrix", re.I)


def _choose(place: str | Path, files: Iterable[str], wanted: str | None, how: str) -> list[str]:
    """The files of the one model there, or of the one whose name is or has `wanted`."""
    models = sorted(
        {
            hub.gguf_parts(x)[0]
            for x in files
            if x.lower().endswith(".gguf") and not NOT_A_MODEL.search(PurePath(x).name)
        }
    )
    chosen = models
    if wanted is not None:
        tag = re.compile(rf"(^|[-._/]){re.escape(wanted)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.I)
        chosen = [x for x in models if wanted in hub.gguf_parts(x)] or [x for x in models if tag.search(x)]
        if not chosen:
            raise BadInput(f"{place} has no GGUF model '{wanted}'; it has {', '.join(models) or 'none'}")
    if len(chosen) > 1:
        raise BadInput(
            f"{place} holds several GGUF models ({', '.join(chosen)}); name one, as in {how.format(chosen[0])}"
        )
    return hub.gguf_parts(chosen[0]) if chosen else []


def find_files(name: str | Path) -> list[Path]:
    """Of a file, a folder, a hub name or `owner/name:Q4_K_M`. None are found where there are other weights."""
    path = Path(name).expanduser()
    if path.is_file():
        is_gguf = hub.is_gguf(path) or path.suffix.lower() == ".gguf"
        return [path.with_name(part) for part in hub.gguf_parts(path.name)] if is_gguf else []
    model, wanted = hub.split_file(name)
    files = hub.list_files(model)
    if wanted is None and any(re.fullmatch(r"[^/]*\.(safetensors|bin)", file) for file in files):
        return []
    how = f"{path}/{{}}" if path.is_dir() else f"{str(model).partition('@')[0]}:{{}}"
    chosen = _choose(model, files, wanted, how)
    folder = hub.resolve(model, chosen) if chosen else path
    return [folder / file for file in chosen]
