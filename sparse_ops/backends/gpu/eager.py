"""The Triton back end: each operation is launched as it is called."""

from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from ...arithmetic import PLAIN, Scoring
from ...batch import Batch
from ...errors import BadInput
from ...formats.grouped import Grouped
from ...formats.low_bit import Int8
from ...formats.packed import Packed
from ...formats.sparse import RUNS, Sparse16
from ...routing import MAX_EXPERTS, by_expert
from . import elementwise, grouped, low_bit, routing, rows, tiles, vectors
from .attention import DeviceSlots, device_table
from .launch import INTERPRETED
from .routing import EVERY_ROW, Choice

FEW_TOKENS = 8


def _operands(*tensors: Tensor) -> list[Tensor]:
    """The kernels take addresses, so what they assume is checked here."""
    if len(devices := {x.device for x in tensors}) > 1:
        raise BadInput(f"the operands are on different devices: {', '.join(sorted(map(str, devices)))}")
    if not (tensors[0].is_cpu if INTERPRETED else tensors[0].is_cuda):
        wanted = (
            "the cpu while TRITON_INTERPRET is set" if INTERPRETED else "a GPU, or on the cpu with TRITON_INTERPRET=1"
        )
        raise BadInput(f"the operands are on {tensors[0].device}, but the Triton kernels run on {wanted}")
    return [(x.float() if x.is_floating_point() else x).contiguous() for x in tensors]


def _expect(agreed: bool, operation: str, *tensors: Tensor) -> None:
    if not agreed:
        raise BadInput(f"{operation} cannot take the shapes {', '.join(str(list(x.shape)) for x in tensors)}")


def _some_rows(matrix: Packed, own: slice) -> Packed:
    """Only as far as these kernels read it."""
    if isinstance(matrix, Sparse16):
        runs = matrix.runs._replace(mask=matrix.runs.mask[own], offsets=matrix.runs.offsets[own.start : own.stop + 1])
        return matrix.holding(scales=matrix.scales[own], **dict(zip(RUNS, runs, strict=True)))
    return matrix.holding(**{name: matrix.tensors[name][own] for name in matrix.STORED if name not in matrix.BY_COLUMN})


class Triton:
    replays_graphs = not INTERPRETED

    def __init__(self) -> None:
        self._used: set[str] = set()

    @property
    def kernels_used(self) -> list[str]:
        return sorted(self._used)

    def describe(self, device: str) -> str:
        return f"{torch.cuda.get_device_name(device)}: {', '.join(self.kernels_used)}"

    def note(self, *kernels: str) -> None:
        self._used.update(kernels)

    def embed(self, ids: Tensor, matrix: Packed) -> Tensor:
        ids = _operands(ids, matrix.scales)[0]
        if isinstance(matrix, Grouped):
            return grouped.embed(ids, matrix)
        return low_bit.embed(ids, matrix) if isinstance(matrix, Int8) else elementwise.embed(ids, matrix)

    def linear(self, x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
        x, _, *biases = _operands(x, matrix.scales, *([] if bias is None else [bias]))
        _expect(x.shape[-1] == matrix.columns and all(b.shape == (matrix.rows,) for b in biases), "linear", x, *biases)
        y = self._product(x.view(-1, matrix.columns), matrix, biases[0] if biases else None)
        return y.view(*x.shape[:-1], matrix.rows)

    def indexed(self, x: Tensor, routes: Tensor, matrix: Packed, bias: Tensor | None, experts: int) -> Tensor:
        """A decoding step finds its experts on the GPU, so that it can be a CUDA graph. A prefill asks for them."""
        x, routes, _, *biases = _operands(x, routes, matrix.scales, *([] if bias is None else [bias]))
        chosen, n, bias = routes.shape[-1] // 2, matrix.columns, biases[0] if biases else None
        fits = x.shape[:-1] == routes.shape[:-1] and x.shape[-1] in (n, chosen * n) and matrix.rows % experts == 0
        _expect(fits and all(b.shape == (matrix.rows,) for b in biases), "indexed", x, routes, *biases)
        if x.shape[-2:-1] == (1,) or 0 < x.shape[:-1].numel() <= FEW_TOKENS:
            choice = Choice(routes, chosen, experts, chosen * n // x.shape[-1])
            return self._product(x.view(-1, n), matrix, bias, choice).view(*x.shape[:-1], -1)

        def product(inputs: Tensor, own: slice) -> Tensor:
            return self._product(inputs, _some_rows(matrix, own), None if bias is None else bias[own])

        return by_expert(x, routes, experts, (matrix.rows, n), product)

    def _product(self, x: Tensor, matrix: Packed, bias: Tensor | None, choice: Choice = EVERY_ROW) -> Tensor:
        if isinstance(matrix, Int8):
            self.note("byte tiles")
            return low_bit.product(x, matrix, bias, choice)
        few = 0 < len(x) <= FEW_TOKENS or choice.routes is not None
        if isinstance(matrix, Grouped):
            self.note(f"grouped {'rows' if few else 'tiles'}")
            x = x if matrix.order is None else x.index_select(1, matrix.order)
            return (
                grouped.few_tokens(x, matrix, bias, choice)
                if few
                else tiles.product(x, matrix, partial(grouped.expand, matrix), bias)
            )
        runs = matrix.runs if isinstance(matrix, Sparse16) else None
        self.note(f"{'sparse' if runs else 'dense'} {'rows' if few else 'tiles'}")
        if not few:
            return tiles.product(x, matrix, partial(tiles.expand, matrix, runs), bias)
        if runs:
            return rows.sparse_product(x, runs, matrix.scales, bias, choice)
        return rows.dense_product(x, matrix, bias, choice)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
        _expect(weight.shape == x.shape[-1:] and eps.numel() == 1, "rms_norm", x, weight, eps)
        return vectors.rms_norm(*_operands(x, weight, eps))

    def head_norm(self, x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
        _expect(x.shape[-1] % len(weight) == 0, "head_norm", x, weight)
        return self.rms_norm(x.unflatten(-1, (-1, len(weight))), weight, eps).flatten(-2)

    def rotary(self, positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
        return elementwise.rotary(*_operands(positions, frequencies, amplitude))

    def rotate(self, x: Tensor, cos_sin: Tensor, head_dim: int | None = None) -> Tensor:
        turned, head_dim = cos_sin.shape[-1], head_dim or cos_sin.shape[-1]
        fits = x.shape[:-1] == cos_sin.shape[:-1] and x.shape[-1] % head_dim == turned % 2 == 0 and turned <= head_dim
        _expect(fits, "rotate", x, cos_sin)
        x, cos_sin = _operands(x, cos_sin)
        return elementwise.rotate(x, cos_sin, head_dim)

    def gate(self, x: Tensor, up: Tensor, curve: Tensor | None = None) -> Tensor:
        given = [x, up] if curve is None else [x, up, curve]
        _expect(x.shape == up.shape and (curve is None or curve.shape == (4,)), "gate", *given)
        return elementwise.gate(*_operands(*given))

    def scale(self, x: Tensor, factor: Tensor) -> Tensor:
        _expect(factor.numel() == 1, "scale", x, factor)
        return elementwise.scale(*_operands(x, factor))

    def cap(self, x: Tensor, limit: Tensor) -> Tensor:
        _expect(limit.numel() == 1, "cap", x, limit)
        return elementwise.cap(*_operands(x, limit))

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        return x.narrow(-1, first, count).clone(memory_format=torch.contiguous_format)

    def route(self, logits: Tensor, chosen: int, among: int) -> Tensor:
        _expect(0 < chosen <= logits.shape[-1] <= MAX_EXPERTS and among in (chosen, logits.shape[-1]), "route", logits)
        return routing.route(_operands(logits)[0], chosen, among)

    def mix(self, y: Tensor, routes: Tensor) -> Tensor:
        _expect(y.shape[:-1] == routes.shape[:-1] and 2 * y.shape[-1] % routes.shape[-1] == 0, "mix", y, routes)
        return elementwise.mix(*_operands(y, routes))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        _expect(a.shape == b.shape, "add", a, b)
        return elementwise.add(*_operands(a, b))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, batch: Batch, layer: int, head_dim: int, scoring: Scoring = PLAIN
    ) -> Tensor:
        for given, length in ((scoring.cap, 1), (scoring.sinks, q.shape[2] // head_dim)):
            if given is not None:
                _expect(_operands(given, q)[0] is given and given.shape == (length,), "attend", q, given)
        if isinstance(batch.slots, DeviceSlots):  # a CUDA graph's
            return batch.slots.attend(batch.slots.paging.home(layer, scoring.window), q, k, v, batch.mask, scoring)
        stored, asked, home = batch.place(q, k, layer, head_dim, scoring.window)
        cache, spans = stored.cache, list(zip(asked.spans, stored.spans, strict=True))
        mask = q.new_ones(len(spans), stored.keys, dtype=torch.int64) if batch.mask is None else batch.mask
        q, k, v, mask, _ = _operands(q, k, v, mask if mask.dtype == torch.int64 else mask.bool().long(), cache.scales)
        width, counts = cache.kv_heads * cache.head_dim, [(ours.new, theirs.new) for ours, theirs in spans]
        fits = mask.shape == (len(spans), stored.keys) and len(q) == len(k)
        alike = k.shape == v.shape and k.shape[2] == width and q.shape[1] <= k.shape[1] and q.shape[2] % width == 0
        _expect(fits and alike and sum(new for _, new in counts) == k.shape[:2].numel(), "attend", q, k, v, mask)

        whole, parts, first, done = DeviceSlots.of(cache, device_table(stored)), [], 0, 0
        for (queries, new), alike_ones in groupby(counts):  # sequences that add as many tokens share their launches
            rows = len(list(alike_ones))
            some = slice(first, first + rows)
            q_part, k_part, v_part = (
                x.flatten(0, 1)[done : done + rows * count].view(rows, count, -1)
                for x, count in ((q, queries), (k, new), (v, new))
            )
            y = whole._replace(table=whole.table[:, some]).attend(home, q_part, k_part, v_part, mask[some], scoring)
            parts.append(y.flatten(0, 1))
            first, done = first + rows, done + rows * new
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(q.shape)
