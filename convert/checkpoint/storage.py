"""The checkpoint folder: a config, safetensors shards, and a manifest with each tensor's SHA-256."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ...sparse_ops import Damaged
from ...sparse_ops.errors import about
from .. import hub
from ..digest import tensor_digest
from ..staging.switching import whole_folder

MANIFEST = "samebits.json"
# Not transformers' own names, so that a stock Llama class finds no weights and fails, rather than start at random.
SHARD, SHARDS = "samebits-{:05}.safetensors", "samebits-*.safetensors"
SHARD_BYTES = 2**29
MAPPED_BYTES = 2**24


def in_shards(groups: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """It refills one dictionary, so that a caller's loop variable does not keep the last shard beside the next."""
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in (item for group in groups for item in group.items()):
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield shard


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    """Beside a config.json."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from error
    shutil.copymode(path.with_name("config.json"), path)  # safetensors leaves it readable only by its owner


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    (folder / MANIFEST).write_text(json.dumps(content, indent=1, sort_keys=True) + "\n", encoding="utf-8")


def record_quality(folder: Path, quality: dict[str, float]) -> None:
    write_manifest(folder, hub.read_json(folder / MANIFEST) | {"quality": quality})


def recorded(checkpoint: Path, key: str) -> dict[str, float]:
    """The `errors` of its layers or its `quality`, if it came straight from the command that measured them."""
    found = hub.read_json(checkpoint / MANIFEST).get(key) if (checkpoint / MANIFEST).exists() else None
    return {name: x for name, x in found.items() if type(x) in (int, float)} if isinstance(found, dict) else {}


def stored_bytes(checkpoint: Path) -> int:
    """Of a folder's weight files, or of a single file."""
    return sum(path.stat().st_size for path in (read_manifest(checkpoint) if checkpoint.is_dir() else [checkpoint]))


def read_settings(folder: Path) -> dict[str, Any]:
    return hub.read_json(whole_folder(folder) / "config.json")


def compare_names(found: Iterable[str], recorded: dict[str, str]) -> None:
    if odd := recorded.keys() ^ found:
        raise Damaged(f"it is damaged: the tensor {min(map(str, odd))} is missing, or has no recorded SHA-256")


def compare_digests(found: dict[str, str], recorded: dict[str, str]) -> None:
    compare_names(found, recorded)
    for name, digest in found.items():
        if digest != recorded[name]:
            raise Damaged(f"it is damaged: the tensor {name} does not match its SHA-256")


def check_digests(tensors: dict[str, Tensor], recorded: dict[str, str]) -> None:
    compare_digests({name: tensor_digest(tensor) for name, tensor in tensors.items()}, recorded)


def read_manifest(folder: Path) -> dict[Path, dict[str, str]]:
    """Each shard, and its tensors' digests."""
    manifest = hub.read_json(folder / MANIFEST).get("sha256")
    if not isinstance(manifest, dict) or not all(isinstance(digests, dict) for digests in manifest.values()):
        raise Damaged(f"{folder / MANIFEST}: it is damaged: it lists no shards")
    return {folder / Path(shard).name: digests for shard, digests in manifest.items()}


def open_shard(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, FileNotFoundError) as error:
        hub.refuse_lfs_pointer(path)
        raise Damaged(f"{path}: it is damaged or missing: {error}") from error


def read_shard(path: Path, digests: dict[str, str]) -> dict[str, Tensor]:
    with open_shard(path) as file, about(path):
        # Copied, so that what was checked cannot change with the file.
        found = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        check_digests(found, digests)
    return found


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """All of them, each checked against the manifest."""
    return {name: x for shard in read_manifest(folder).items() for name, x in read_shard(*shard).items()}


class Shards:
    """Reads a checkpoint's tensors one at a time.

    Opening a shard parses its whole header, so it stays open until `MAPPED_BYTES` have been read. Closing it gives
    its pages back.
    """

    def __init__(self, folder: Path) -> None:
        self._digests = read_manifest(folder)
        self.paths = {name: path for path, digests in self._digests.items() for name in digests}
        self._open: dict[Path, Any] = {}
        self._bytes_read = 0

    def read(self, name: str) -> Tensor:
        if self._bytes_read > MAPPED_BYTES:
            self._open, self._bytes_read = {}, 0
        if (path := self.paths[name]) not in self._open:
            self._open[path] = open_shard(path)
            with about(path):
                compare_names(self._open[path].keys(), self._digests[path])
        tensor = self._open[path].get_tensor(name).clone()
        with about(path):
            check_digests({name: tensor}, {name: self._digests[path][name]})
        self._bytes_read += tensor.nbytes
        return tensor
