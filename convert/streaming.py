"""A checkpoint's model whose matrices stay on disk, and are read and checked each time that they are used."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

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


def stream_model(path: str | Path) -> SamebitsForCausalLM:
    """For exporting, in the memory of one layer. A single file is loaded whole."""
    if not ((folder := Path(path).expanduser()) / checkpoint.MANIFEST).exists():
        return load_model(path)
    config, manifest = checkpoint.read_config(folder), checkpoint.read_manifest(folder)
    shards = {name: shard for shard, digests in manifest.items() for name in digests}

    def read(name: str) -> Tensor:
        return checkpoint.read_shard(shards[name], {name: manifest[shards[name]][name]}, whole=False)[name]

    def read_matrix(name: str, columns: int) -> Packed:
        stored = {key: read(key) for part in STORED if (key := f"{name}.{part}") in shards}
        with about(folder):
            return take_matrix(stored, name, columns).packed

    def take(tensors: dict[str, Tensor], name: str, columns: int) -> Matrix:
        if (scales := tensors.get(f"{name}.scales")) is None or scales.ndim != 1:
            raise BadInput(f"the tensor {name}.scales is missing, or is not a vector")
        for part in STORED:
            tensors.pop(f"{name}.{part}", None)
        return StreamedMatrix(columns, scales, partial(read_matrix, name, columns))

    tensors = {name: torch.empty(0) if name.endswith(BULKY) else read(name) for name in shards}
    try:
        return SamebitsForCausalLM(config, tensors, hub.read_generation_config(folder), take)
    except BadInput as error:
        raise Damaged(f"{folder}: it is damaged, or its config was changed: {error}") from error
