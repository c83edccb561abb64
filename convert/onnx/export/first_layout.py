"""The products as 0.1.0 exported them, so that its files can be compared with their checkpoints.

It gives their nodes and tensors. Their functions are known by the digests in bodies.py.
"""

from functools import partial
from typing import Any

import numpy as np

from ....sparse_ops.formats.packed import Packed, row_chunks
from .emitter import DOMAIN, Emitter
from .weights import Arrays
from .writer import Name

RUN = 2**15  # columns in one product


def _planes(matrix: Packed) -> Arrays:
    """The high and low bytes [columns, rows] of `integers + 2^15`, and 2^15 times each row's sum."""
    high, low = (np.empty((matrix.columns, matrix.rows), np.uint8) for _ in range(2))
    offsets = np.empty(matrix.rows, np.float64)
    for rows in row_chunks(matrix.rows, matrix.columns):
        integers = matrix.integers(rows).cpu().T.contiguous().numpy()
        high[:, rows], low[:, rows] = (integers >> 8) + 128, integers & 255
        offsets[rows] = integers.sum(0, dtype=np.int64) * 2**15
    runs = {
        f"{name}.{x // RUN}": plane[x : x + RUN]
        for name, plane in (("high", high), ("low", low))
        for x in range(0, len(high), RUN)
    }
    return runs | {"offsets": offsets}


class FirstEmitter(Emitter):
    def _old(self, name: str, *inputs: Name, outputs: int = 1) -> Any:
        return self.graph.node(name, *inputs, outputs=outputs, domain=DOMAIN)

    def _runs(self, matrix: Packed, make: Any) -> list[list[Name]]:
        """The two planes of each run of columns."""
        widths = [min(RUN, matrix.columns - first) for first in range(0, matrix.columns, RUN)]
        return [
            [self.weights.part(matrix, f"{name}.{i}", make, np.uint8, width, matrix.rows) for name in ("high", "low")]
            for i, width in enumerate(widths)
        ]

    def embed(self, ids: Name, matrix: Packed) -> Name:
        runs, scales = self._runs(matrix, partial(_planes, matrix)), self.weights.tensor(matrix.scales)
        parts = [self._old("Embed", ids, *planes, scales) for planes in runs]
        return parts[0] if len(parts) == 1 else self.graph.Concat(*parts, axis=-1)

    def _product(self, x: Name, matrix: Packed) -> Name:
        if x not in self.quantised:
            self.quantised[x] = self._old("Quantise", x, outputs=2)
        (x, token_scale), runs = self.quantised[x], self._runs(matrix, make := partial(_planes, matrix))
        sums, offsets = None, self.weights.part(matrix, "offsets", make, np.float64, matrix.rows)
        for i, planes in enumerate(runs):
            part = x if len(runs) == 1 else self.graph.Slice(x, [i * RUN], [(i + 1) * RUN], [-1])
            product = self._old("Product", part, *planes)
            sums = product if sums is None else sums + product
        assert sums is not None
        return self._old("Rescale", sums, offsets, self.weights.tensor(matrix.scales), token_scale)
