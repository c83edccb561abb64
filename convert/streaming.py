"""A checkpoint's model whose matrices stay on disk, and are read and checked each time that they are used."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..sparse_ops import BadInput, Damaged
from ..sparse_ops.errors import about
from ..sparse_ops.matrix import STORED, Matrix
from ..sparse_ops.packed import Packed
from . import checkpoint, hub
from .assemble import take_matrix
from .hf import SamebitsForCausalLM, load_model

BULKY = ("values", "mask", "multipliers")
MAPPED_BYTES = 2**24


class StreamedMatrix(Matrix):
    """It holds only its scales, so only `packed`, and what is made from that, describes it."""

    def __init__(self, columns: int, scales: Tensor, read: Callable[[], Packed]) -> None:
        super().__init__(Packed(columns, torch.empty(0, dtype=torch.int16), scales))
        self._read = read

    def check_edits(self) -> None:
        """Each reading is checked."""

    @property
    def packed(self) -> Packed:
        return self._read()._replace(scales=self._packed.scales)


class _Shards:
    """Reads a checkpoint's tensors one at a time.

    Opening a shard parses its whole header, so it stays open until `MAPPED_BYTES` have been read. Closing it gives
    its pages back.
    """

    def __init__(self, folder: Path) -> None:
        self._digests = checkpoint.read_manifest(folder)
        self.paths = {name: path for path, digests in self._digests.items() for name in digests}
        self._open: dict[Path, Any] = {}
        self._bytes_read = 0

    def read(self, name: str) -> Tensor:
        if self._bytes_read > MAPPED_BYTES:
            self._open, self._bytes_read = {}, 0
        if (path := self.paths[name]) not in self._open:
            self._open[path] = checkpoint.open_shard(path)
            with about(path):
                checkpoint.compare_names(self._open[path].keys(), self._digests[path])
        tensor = self._open[path].get_tensor(name).clone()
        with about(path):
            checkpoint.check_digests({name: tensor}, {name: self._digests[path][name]})
        self._bytes_read += tensor.nbytes
        return tensor


def stream_model(path: str | Path) -> SamebitsForCausalLM:
    """For exporting, in the memory of one layer. A single file is loaded whole."""
    if not ((folder := Path(path).expanduser()) / checkpoint.MANIFEST).exists():
        return load_model(path)
    config, shards = checkpoint.read_config(folder), _Shards(folder)

    def read_matrix(name: str, columns: int) -> Packed:
        stored = {key: shards.read(key) for part in STORED if (key := f"{name}.{part}") in shards.paths}
        with about(folder):
            return take_matrix(stored, name, columns).packed

    def take(tensors: dict[str, Tensor], name: str, columns: int) -> Matrix:
        if (scales := tensors.get(f"{name}.scales")) is None or scales.ndim != 1:
            raise BadInput(f"the tensor {name}.scales is missing, or is not a vector")
        for part in STORED:
            tensors.pop(f"{name}.{part}", None)
        return StreamedMatrix(columns, scales, partial(read_matrix, name, columns))

    tensors = {name: torch.empty(0) if name.endswith(BULKY) else shards.read(name) for name in shards.paths}
    try:
        return SamebitsForCausalLM(config, tensors, hub.read_generation_config(folder), take)
    except BadInput as error:
        raise Damaged(f"{folder}: it is damaged, or its config was changed: {error}") from error
