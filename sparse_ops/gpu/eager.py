"""The Triton back end: each operation is launched as it is called."""

import torch
from torch import Tensor

from ..cache import KVCache
from ..errors import BadInput
from ..packed import Packed
from . import elementwise, rows, tiles, vectors
from .attention import DeviceCache
from .launch import INTERPRETED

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


class Triton:
    replays_graphs = not INTERPRETED

    def __init__(self) -> None:
        self._used: set[str] = set()

    @property
    def kernels_used(self) -> list[str]:
        return sorted(self._used)

    def note(self, *kernels: str) -> None:
        self._used.update(kernels)

    def embed(self, ids: Tensor, matrix: Packed) -> Tensor:
        return elementwise.embed(_operands(ids, matrix.scales)[0], matrix)

    def linear(self, x: Tensor, matrix: Packed, bias: Tensor | None) -> Tensor:
        x, _, *biases = _operands(x, matrix.scales, *([] if bias is None else [bias]))
        _expect(x.shape[-1] == matrix.columns and all(b.shape == (matrix.rows,) for b in biases), "linear", x, *biases)
        flat, bias, runs = x.view(-1, matrix.columns), biases[0] if biases else None, matrix.runs
        if matrix.mask is not None and runs is None:  # the interpreter is given the CPU's matrices
            runs = matrix.runs_on(x.device)
        few = 0 < len(flat) <= FEW_TOKENS
        self.note(f"{'sparse' if runs else 'dense'} {'rows' if few else 'tiles'}")
        if not few:
            y = tiles.product(flat, matrix, runs, bias)
        else:
            y = rows.sparse_product(flat, runs, matrix.scales, bias) if runs else rows.dense_product(flat, matrix, bias)
        return y.view(*x.shape[:-1], matrix.rows)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
        _expect(weight.shape == x.shape[-1:] and eps.numel() == 1, "rms_norm", x, weight, eps)
        return vectors.rms_norm(*_operands(x, weight, eps))

    def head_norm(self, x: Tensor, weight: Tensor, eps: Tensor) -> Tensor:
        _expect(x.shape[-1] % len(weight) == 0, "head_norm", x, weight)
        return self.rms_norm(x.unflatten(-1, (-1, len(weight))), weight, eps).flatten(-2)

    def rotary(self, positions: Tensor, frequencies: Tensor, amplitude: Tensor) -> Tensor:
        return elementwise.rotary(*_operands(positions, frequencies, amplitude))

    def rotate(self, x: Tensor, waves: Tensor) -> Tensor:
        dim = waves.shape[-1]
        _expect(x.shape[:-1] == waves.shape[:-1] and x.shape[-1] % dim == dim % 2 == 0, "rotate", x, waves)
        return elementwise.rotate(*_operands(x, waves))

    def gate(self, x: Tensor, up: Tensor) -> Tensor:
        _expect(x.shape == up.shape, "gate", x, up)
        return elementwise.gate(*_operands(x, up))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        _expect(a.shape == b.shape, "add", a, b)
        return elementwise.add(*_operands(a, b))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, head_dim: int) -> Tensor:
        cache = KVCache(1, k.shape[2] // head_dim, head_dim, q.device)
        cache.reserve(*k.shape[:2])
        return self.attend_cached(q, k, v, mask, cache, 0)

    def attend_cached(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cache: KVCache, layer: int) -> Tensor:
        q, k, v, mask, _ = _operands(q, k, v, mask if mask.dtype == torch.int64 else mask.bool().long(), cache.scales)
        keys, width = cache.length + k.shape[1], cache.kv_heads * cache.head_dim
        fits = 0 <= layer < len(cache.scales) and keys <= cache.capacity and mask.shape == (cache.batch, keys)
        alike = k.shape == v.shape and k.shape[::2] == (cache.batch, width) and len(q) == cache.batch
        _expect(fits and alike and q.shape[1] <= k.shape[1] and q.shape[2] % width == 0, "attend", q, k, v, mask)
        return DeviceCache.of(cache).attend(layer, q, k, v, mask)
