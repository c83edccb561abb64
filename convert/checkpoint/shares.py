"""Reads one rank's rows of a checkpoint, and hashes tensors whose rows are spread over the ranks."""

import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...sparse_ops import BadInput, formats
from ...sparse_ops.errors import about
from ...sparse_ops.model.architecture import Architecture
from ...sparse_ops.model.matrix import Matrix
from ...sparse_ops.parallel.ranks import Ranks
from ...sparse_ops.parallel.split import Split, SplitMatrix, even_bounds
from ..digest import tensor_digest
from . import storage
from .assemble import TakeMatrix, take_matrix

Slices = dict[str, Any]  # by name, safetensors' readers of a range of rows


def _joined_digests(ranks: Ranks, tensors: dict[str, Tensor]) -> dict[str, str]:
    """Each whole tensor is put together on one rank, from the bytes that the ranks hold, and dropped again."""
    names = sorted(tensors)
    digests: dict[str, str] = {}
    for first in range(0, len(names), ranks.size):
        turn = names[first : first + ranks.size]
        handed = [ranks.hand_to(rank, tensors[name].to("cpu", copy=True)) for rank, name in enumerate(turn)]
        digests |= {name: tensor_digest(torch.cat(parts)) for name, parts in zip(turn, handed, strict=True) if parts}
    return {name: digest for found in ranks.from_each(lambda: digests) for name, digest in found.items()}


def _digests(tensors: dict[str, Tensor], splits: dict[str, Split]) -> dict[str, str]:
    whole = tuple(f".{part}" for kind in formats.FORMATS.values() for part in kind.BY_COLUMN)
    spread = {name: x for name, x in tensors.items() if name.rpartition(".")[0] in splits and not name.endswith(whole)}
    joined = _joined_digests(next(iter(splits.values())).ranks, spread) if spread else {}
    return {name: joined.get(name) or tensor_digest(x) for name, x in tensors.items()}


def module_digests(module: nn.Module) -> dict[str, str]:
    """Of its parameters and buffers, each whole. If it is split, every rank must call this."""
    splits = {name: x.split for name, x in module.named_modules() if isinstance(x, SplitMatrix)}
    return _digests(dict((*module.named_parameters(), *module.named_buffers())), splits)


def _row_values(kind: type[formats.Packed], matrix: Slices, rows: int, ranks: Ranks) -> Tensor:
    """How many values each row stores. Of a sparse matrix, each rank counts an equal part."""
    if not kind.SPARSE:
        return torch.full((rows,), math.prod(matrix["values"].get_shape()[1:]))
    own = slice(rows * ranks.rank // ranks.size, rows * (ranks.rank + 1) // ranks.size)
    counts = kind.row_counts({part: reader[own] for part, reader in matrix.items() if part != "values"}).numpy()
    return torch.cat([torch.from_numpy(x) for x in ranks.from_each(lambda: counts)])


def _share(matrix: Slices, ranks: Ranks, experts: int | None) -> tuple[Split, dict[str, slice]] | None:
    """An expert's rows stay together.

    None if each rank should read it all: it has too few rows or experts, or is malformed, which loading then explains.
    """
    shapes = {part: reader.get_shape() for part, reader in matrix.items()}
    kind = next((x for x in formats.FORMATS.values() if {*x.STORED} == shapes.keys()), None)
    if kind is None or not all(shape and (shape[0] or part in kind.BY_COLUMN) for part, shape in shapes.items()):
        return None
    by_row = [part for part in shapes if part not in kind.BY_COLUMN and (part != "values" or not kind.SPARSE)]
    units = experts or shapes["scales"][0]
    if (rows := shapes["scales"][0]) % units or units < ranks.size or any(shapes[part][0] != rows for part in by_row):
        return None
    sizes = {part: reader[:0].element_size() * math.prod(shapes[part]) for part, reader in matrix.items()}
    counts, stored = _row_values(kind, matrix, rows, ranks), shapes["values"][0] if kind.SPARSE else None
    beside_values = sum(sizes[part] for part in by_row if part != "values") // rows
    row_bytes = counts * matrix["values"][:0].element_size() + beside_values
    bounds = [x * (rows // units) for x in even_bounds(row_bytes.view(units, -1).sum(1), ranks.size)]
    first, last = bounds[ranks.rank : ranks.rank + 2]
    start, stop = (min(int(counts[:row].sum()), shapes["values"][0]) for row in (first, last))
    ranges = {"values": slice(start, stop if last < rows else None)} | dict.fromkeys(by_row, slice(first, last))
    return Split(ranks, bounds, stored, sum(sizes.values())), ranges


def _open(folder: Path, files: ExitStack) -> tuple[dict[str, str], Slices]:
    digests: dict[str, str] = {}
    readers: Slices = {}
    for path, recorded in storage.read_manifest(folder).items():
        file = files.enter_context(storage.open_shard(path))
        readers |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        digests |= recorded
    return digests, readers


def read_share(folder: Path, ranks: Ranks, model: Architecture) -> tuple[dict[str, Tensor], TakeMatrix]:
    """This rank's tensors, checked against the manifest with the others' help, and what makes matrices of them."""
    with ExitStack() as files:
        recorded, readers = ranks.together(partial(_open, folder, files))
        shapes = {name: (x.get_dtype(), x.get_shape()) for name, x in readers.items()}
        copies = ranks.from_each(lambda: (recorded, shapes, (folder / "config.json").read_bytes()))
        if any(other != copies[0] for other in copies):
            raise BadInput(f"{folder}: the ranks have different checkpoints, or one has a damaged copy")
        splits: dict[str, Split] = {}
        ranges: dict[str, slice] = {}
        for name in sorted(name.removesuffix(".scales") for name in readers if name.endswith(".scales")):
            matrix = {part: readers[key] for part, key in formats.stored_names(name, readers).items()}
            stack = model.stacks.get(name.rpartition(".")[0])
            if share := _share(matrix, ranks, stack.count if stack else None):
                splits[name] = share[0]
                ranges |= {f"{name}.{part}": rows for part, rows in share[1].items()}
        tensors = {name: reader[ranges.get(name, ...)].clone() for name, reader in readers.items()}
    found = _digests(tensors, splits)
    with about(folder):
        ranks.together(partial(storage.compare_digests, found, recorded))

    def take(tensors: dict[str, Tensor], name: str, columns: int) -> Matrix:
        own = take_matrix(tensors, name, columns)
        return SplitMatrix(own.packed, splits[name]) if name in splits else own

    return tensors, take
