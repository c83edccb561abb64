"""An export's initializers. Each matrix is worked out only as it is written, so that no two are held at once."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnx_ir
import torch
from torch import Tensor
from torch.nn.functional import pad

from ....sparse_ops.formats.low_bit import Int8
from ....sparse_ops.formats.packed import Packed, padded, row_chunks
from . import functions
from .writer import Name, Writer

PIECE = 2**24  # weights that are expanded together
LARGEST_PACKED = 2**30  # weights; ONNX Runtime folds no larger a constant
TURNS = 6  # of the ten passes that its optimiser makes at most

Initializers = dict[str, onnx_ir.TensorProtocol]
Arrays = dict[str, np.ndarray]


def _by_column(x: Tensor, experts: int | None) -> np.ndarray:
    """[rows, columns] as [columns, rows], or as [experts, columns, each one's rows]."""
    return (x.T if experts is None else x.unflatten(0, (experts, -1)).mT).cpu().contiguous().numpy()


def _plane_names(matrix: Packed) -> tuple[list[str], int]:
    """And their columns."""
    return (["bytes"], padded(matrix.columns)) if isinstance(matrix, Int8) else (["high", "low"], matrix.columns)


def _dense(matrix: Packed, experts: int | None) -> Arrays:
    names, columns = _plane_names(matrix)
    planes = torch.empty(len(names), matrix.rows, columns, dtype=torch.int8, device="cpu")
    for rows in row_chunks(matrix.rows, matrix.columns):
        integers = matrix.integers(rows)
        planes[:, rows] = integers if len(names) == 1 else torch.stack([integers >> 8, (integers & 255) - 128])
    return {name: _by_column(plane, experts) for name, plane in zip(names, planes, strict=True)}


def _narrow(matrix: Packed, rows: slice, experts: int | None) -> Arrays:
    """As `Planes` takes them, after `Codes` or `SparseCodes`."""
    narrow = matrix.narrow(rows)
    assert narrow is not None
    codes = _by_column(pad(narrow.codes, (0, -matrix.columns % narrow.group)), experts)
    codes = codes.reshape(*codes.shape[:-2], -1, narrow.group, codes.shape[-1])
    terms = {"multipliers": narrow.multipliers, "offsets": narrow.offsets}
    arrays = {
        key: _by_column(x[:, : codes.shape[-3]], experts)[..., None, :] for key, x in terms.items() if x is not None
    }
    if matrix.SPARSE:
        arrays["mask"] = np.packbits((codes != 0).reshape(8, -1), axis=0, bitorder="little").view(np.int8)
        arrays["values"] = np.concatenate([np.zeros(1, np.int8), codes[codes != 0]])
    else:
        arrays["codes"] = codes
    return {f"{name}.{rows.start}": x for name, x in arrays.items()}


class Weights:
    def __init__(self, graph: Writer, call: Callable[..., Any], tensors: dict[str, Tensor], packed: bool) -> None:
        """If `packed`, what fits a byte is stored so, and the graph expands it."""
        self.graph, self.call, self.packed = graph, call, packed
        self.names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        self.initializers: Initializers = {}
        self._latest = lru_cache(maxsize=1)(lambda make: make())
        self._planes: dict[int, list[Name]] = {}
        self._turns: list[Name] = []
        self._expanded = [0] * TURNS  # weights in each

    def tensor(self, tensor: Tensor) -> Name:
        name = self.names[tensor.data_ptr()]
        self.initializers[name] = onnx_ir.tensor(tensor.detach().cpu().numpy())
        return Name(self.graph, name)

    def lazy(self, matrix: Packed, name: str, make: Callable[[], np.ndarray], dtype: Any, *shape: int) -> Name:
        name = self.names[matrix.scales.data_ptr()].removesuffix("scales") + name
        kind = onnx_ir.DataType.from_numpy(np.dtype(dtype))
        tensor = onnx_ir.LazyTensor(lambda: onnx_ir.tensor(make()), kind, onnx_ir.Shape(shape), name=name)
        self.initializers.setdefault(name, tensor)
        return Name(self.graph, name)

    def part(self, matrix: Packed, name: str, make: Callable[[], Arrays], dtype: Any, *shape: int) -> Name:
        """One of several arrays that are made together."""
        return self.lazy(matrix, name, lambda: self._latest(make)[name], dtype, *shape)

    def small(self, matrix: Packed, name: str, x: Tensor) -> Name:
        array = x.cpu().numpy()
        return self.lazy(matrix, name, lambda: array, array.dtype, *array.shape)

    def planes(self, matrix: Packed, experts: int | None = None) -> list[Name]:
        """int8 [columns, rows], with any experts as a first axis: one of the byte rule, and else a high and a low."""
        if (key := matrix.scales.data_ptr()) not in self._planes:
            if isinstance(matrix, Int8) or not self._is_packed(matrix):
                names, columns = _plane_names(matrix)
                shape = (columns, matrix.rows) if experts is None else (experts, columns, matrix.rows // experts)
                make = partial(_dense, matrix, experts)
                self._planes[key] = [self.part(matrix, name, make, np.int8, *shape) for name in names]
            else:
                self._planes[key] = self._expansion(matrix, experts)
        return self._planes[key]

    def _is_packed(self, matrix: Packed) -> bool:
        fits = self.packed and matrix.BITS <= 8 and matrix.rows * matrix.columns < LARGEST_PACKED
        return fits and matrix.narrow(slice(0, 1)) is not None

    def _expansion(self, matrix: Packed, experts: int | None) -> list[Name]:
        unit = 1 if experts is None else matrix.rows // experts
        step = max(1, PIECE // matrix.columns // unit) * unit
        cuts = [slice(first, min(first + step, matrix.rows)) for first in range(0, matrix.rows, step)]
        pieces = [self._piece(matrix, rows, experts and (rows.stop - rows.start) // unit) for rows in cuts]
        if len(pieces) == 1:
            return pieces[0]
        return [self.graph.Concat(*side, axis=-1 if experts is None else 0) for side in zip(*pieces, strict=True)]

    def _turn(self, weights: int) -> Name:
        """The one that has least to expand so far."""
        self._expanded[chosen := self._expanded.index(min(self._expanded))] += weights
        while len(self._turns) <= chosen:
            self._turns.append(self.call(functions.Later, self._turns[-1] if self._turns else 0.0))
        return self._turns[chosen]

    def _piece(self, matrix: Packed, rows: slice, experts: int | None) -> list[Name]:
        form, make = matrix.narrow(slice(0, 1)), partial(_narrow, matrix, rows, experts)
        assert form is not None
        lead, count = [] if experts is None else [experts], (rows.stop - rows.start) // (experts or 1)
        groups = -(-matrix.columns // form.group)
        shape = [*lead, groups, form.group, count]
        turn = self._turn(size := math.prod(shape))

        def part(name: str, dtype: Any, *sizes: int) -> Name:
            return self.part(matrix, f"{name}.{rows.start}", make, dtype, *sizes)

        if matrix.SPARSE:
            stored = part("values", np.int8, len(make()[f"values.{rows.start}"])), part("mask", np.int8, 1, size // 8)
            levels = self.call(functions.SparseCodes, *stored, shape, turn)
        else:
            levels = self.call(functions.Codes, part("codes", np.int8, *shape), turn)
        if form.levels is not None:
            levels = self.graph.Gather(self.small(matrix, "levels", form.levels.int()), levels)
        multipliers, offsets = (
            0 if x is None else part(name, x.cpu().numpy().dtype, *lead, groups, 1, count)
            for name, x in (("multipliers", form.multipliers), ("offsets", form.offsets))
        )
        whole = [*lead, groups * form.group, count]
        planes = self.call(functions.Planes, levels, multipliers, np.int32(form.gain), offsets, whole)
        if matrix.columns % form.group:
            return [self.graph.Slice(x, [0], [matrix.columns], [-2]) for x in planes]
        return planes
