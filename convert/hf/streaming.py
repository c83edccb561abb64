"""A checkpoint's model whose matrices stay on disk, and are read and checked each time that they are used."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...sparse_ops import BadInput, Damaged, formats
from ...sparse_ops.errors import about
from ...sparse_ops.formats import Dense16, Packed
from ...sparse_ops.model.matrix import Matrix
from .. import hub
from ..checkpoint import storage
from ..checkpoint.assemble import take_matrix
from ..checkpoint.config import read_config
from . import SamebitsForCausalLM, load_model

MAPPED_BYTES = 2**24


@dataclass(eq=False)
class _Unread(Mapping[str, Tensor]):
    """A matrix's tensors, of which only the scales are held."""

    scales: Tensor
    read: Callable[[], Packed]

    def __getitem__(self, name: str) -> Tensor:
        return self.scales if name == "scales" else self.read().tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.read().tensors)

    def __len__(self) -> int:
        return len(self.read().tensors)


class StreamedMatrix(Matrix):
    """Only `packed`, and what is made from that, describes it."""

    def __init__(self, kind: type[Packed], columns: int, scales: Tensor, read: Callable[[], Packed]) -> None:
        super().__init__(Dense16(columns, {"values": torch.empty(0, dtype=torch.int16), "scales": scales}))
        self._packed = kind(columns, _Unread(self._packed.scales, read))

    def check_edits(self) -> None:
        """Each reading is checked."""


class _Shards:
    """Reads a checkpoint's tensors one at a time.

    Opening a shard parses its whole header, so it stays open until `MAPPED_BYTES` have been read. Closing it gives
    its pages back.
    """

    def __init__(self, folder: Path) -> None:
        self._digests = storage.read_manifest(folder)
        self.paths = {name: path for path, digests in self._digests.items() for name in digests}
        self._open: dict[Path, Any] = {}
        self._bytes_read = 0

    def read(self, name: str) -> Tensor:
        if self._bytes_read > MAPPED_BYTES:
            self._open, self._bytes_read = {}, 0
        if (path := self.paths[name]) not in self._open:
            self._open[path] = storage.open_shard(path)
            with about(path):
                storage.compare_names(self._open[path].keys(), self._digests[path])
        tensor = self._open[path].get_tensor(name).clone()
        with about(path):
            storage.check_digests({name: tensor}, {name: self._digests[path][name]})
        self._bytes_read += tensor.nbytes
        return tensor


def stream_model(path: str | Path) -> SamebitsForCausalLM:
    """For exporting, in the memory of one layer. A single file is loaded whole."""
    if not ((folder := Path(path).expanduser()) / storage.MANIFEST).exists():
        return load_model(path)
    config, shards = read_config(folder), _Shards(folder)

    @lru_cache(maxsize=1)
    def read_matrix(name: str, columns: int) -> Packed:
        stored = {key: shards.read(key) for key in formats.stored_names(name, shards.paths).values()}
        with about(folder):
            return take_matrix(stored, name, columns).packed

    def take(tensors: dict[str, Tensor], name: str, columns: int) -> Matrix:
        stored = {part: tensors.pop(key) for part, key in formats.stored_names(name, tensors).items()}
        if (scales := stored.get("scales")) is None or scales.ndim != 1:
            raise BadInput(f"the tensor {name}.scales is missing, or is not a vector")
        with about(name):
            return StreamedMatrix(formats.format_of(stored), columns, scales, partial(read_matrix, name, columns))

    bulky = tuple(f".{part}" for kind in formats.FORMATS.values() for part in kind.STORED if part != "scales")
    tensors = {name: torch.empty(0) if name.endswith(bulky) else shards.read(name) for name in shards.paths}
    try:
        return SamebitsForCausalLM(config, tensors, hub.read_generation_config(folder), take)
    except BadInput as error:
        raise Damaged(f"{folder}: it is damaged, or its config was changed: {error}") from error
