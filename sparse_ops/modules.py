"""The modules that hold weights. Each `forward` is one or two operations of the back end."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import arithmetic
from .backend import Value, ops
from .devices import find_device
from .errors import BadInput
from .factors import DoubleSparseLegacy, canonical_factors
from .packed import Packed, check_finite, row_offsets, with_slack

STORED = ("values", "scales", "mask", "multipliers")


def _target(fn: Callable[[Tensor], Tensor], like: Tensor) -> torch.device:
    """Where `Module._apply`'s function would put a tensor."""
    return fn(like.new_empty(0)).device


class Exact(nn.Module):
    """Moves between devices like any module, but keeps its types: `.half()` would change the bits."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Refuses a device that is absent or cannot be exact, before anything has moved."""
        for device in (*args[:1], kwargs.get("device")):
            if isinstance(device, str | torch.device) and str(device) != "meta":
                find_device(device)
        return super().to(*args, **kwargs)


def exact_vector(x: Tensor, what: str) -> Tensor:
    """A norm weight or a bias, as the arithmetic wants it stored."""
    check_finite(x, what)
    return arithmetic.flush(x.detach().to("cpu", torch.float32))


def _activations(x: Value, width: int, device: torch.device) -> Value:
    if not isinstance(x, Tensor):
        return x
    if not x.is_floating_point() or x.ndim == 0 or x.shape[-1] != width:
        raise BadInput(f"the input is {x.dtype} {list(x.shape)}, but the layer takes floats of shape [..., {width}]")
    if x.device != device:
        raise BadInput(f"the input is on {x.device}, but the layer is on {device}")
    return (x.detach() if x.requires_grad else x).float()


class Matrix(Exact):
    """A `Packed` matrix whose stored tensors are buffers."""

    values: Tensor
    scales: Tensor

    def __init__(self, packed: Packed) -> None:
        super().__init__()
        self.rows, self.columns = packed.rows, packed.columns
        self._hold(packed)

    def _hold(self, packed: Packed) -> None:
        self.row_offsets, self.runs = packed.row_offsets, packed.runs
        for name in STORED:
            if (tensor := getattr(packed, name)) is not None:
                self.register_buffer(name, with_slack(tensor, self.columns) if name == "values" else tensor)
        self._repacked = self._edits()

    def _edits(self) -> list[tuple[int, int]]:
        """Changes when a stored tensor is replaced, or written to."""
        return [(id(x), 0 if x.is_inference() else x._version) for x in self._buffers.values() if x is not None]

    def _stored(self) -> Packed:
        held: dict[str, Any] = self._buffers
        stored = (held["values"], held["scales"], held.get("mask"), self.row_offsets, held.get("multipliers"))
        return Packed(self.columns, *stored, self.runs)

    def _derive(self) -> None:
        stored = self._stored()
        offsets = None if stored.mask is None else row_offsets(stored.mask)
        self._hold(stored._replace(row_offsets=offsets).to(self.scales.device))

    @property
    def packed(self) -> Packed:
        if self.runs is not None and not torch.compiler.is_compiling() and self._edits() != self._repacked:
            self._derive()
        return self._stored()

    def product(self, x: Value, bias: Tensor | None) -> Value:
        return ops(x).linear(x, self.packed, bias)

    def lookup(self, ids: Value) -> Value:
        return ops(ids).embed(ids, self.packed)

    @property
    def bits(self) -> int:
        return 8 * self.values.element_size()

    @property
    def stored(self) -> int:
        """How many values it stores: the non-zeros, if it is sparse."""
        return self.values.numel()

    @property
    def nbytes(self) -> int:
        """As stored."""
        return sum(x.nbytes for x in self.buffers())

    def to_dense(self) -> Tensor:
        return self.packed.stored_on(self.scales.device).integers().float() * self.scales[:, None]

    def to_csr(self) -> Tensor:
        return self.to_dense().to_sparse_csr()

    def extra_repr(self) -> str:
        return f"{self.rows}×{self.columns}, bits={self.bits}, density={self.stored / self.rows / self.columns:.3f}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = _target(fn, self.scales)
        if device.type == self.scales.device.type == "cpu":  # not a move: `share_memory`, say
            super()._apply(fn, recurse)
        if device != self.scales.device or device.type == "cpu":
            self._hold(self._stored().to(device))
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._derive()


class Linear(Exact):
    """What the two kinds of linear layer share: [..., n] to float32 [..., m] through a chain of matrices."""

    bias: Tensor | None

    def __init__(self, bias: Tensor | None, **matrices: Matrix) -> None:
        """The matrices in the order in which they are applied."""
        super().__init__()
        for name, matrix in matrices.items():
            self.add_module(name, matrix)
        if bias is None:
            self.bias = None
        elif bias.shape == (self.m,):
            self.register_buffer("bias", exact_vector(bias, "the bias"))
        else:
            raise BadInput(f"the bias has shape {list(bias.shape)}, but the layer has {self.m} outputs")

    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in self._modules.values() if isinstance(matrix, Matrix)]

    @property
    def m(self) -> int:
        return self.matrices()[-1].rows

    @property
    def n(self) -> int:
        return self.matrices()[0].columns

    out_features, in_features = m, n

    @property
    def density(self) -> float:
        """Stored values over m·n."""
        return sum(matrix.stored for matrix in self.matrices()) / (self.m * self.n)

    def to_dense(self) -> Tensor:
        """The m×n weight, in ordinary floating point."""
        return reduce(torch.matmul, [matrix.to_dense() for matrix in reversed(self.matrices())])

    def forward(self, x: Value) -> Value:
        chain = self.matrices()
        x = _activations(x, chain[0].columns, chain[0].scales.device)
        for matrix in chain[:-1]:
            x = matrix.product(x, None)
        return chain[-1].product(x, self.bias)


class DenseLinear(Linear):
    matrix: Matrix

    def __init__(self, matrix: Matrix, bias: Tensor | None = None) -> None:
        super().__init__(bias, matrix=matrix)

    @classmethod
    def from_weight(cls, weight: Tensor, bias: Tensor | None = None, bits: int = 16) -> Self:
        return cls(Matrix(Packed.quantise(weight, sparse=False, bits=bits)), bias)


class SparsifiedLinear(Linear):
    """`a @ (b @ x) + bias` with both factors sparse: a is m×k and b is k×n."""

    a: Matrix
    b: Matrix

    def __init__(self, a: Matrix, b: Matrix, bias: Tensor | None = None) -> None:
        if a.columns != b.rows:
            raise BadInput(f"a has {a.columns} columns, but b has {b.rows} rows")
        super().__init__(bias, b=b, a=a)

    @classmethod
    def from_legacy(
        cls,
        legacy: DoubleSparseLegacy,
        device: torch.device | str = "cpu",
        bias: Tensor | None = None,
        bits: int = 16,
    ) -> Self:
        a, b = (Matrix(Packed.quantise(factor, sparse=True, bits=bits)) for factor in canonical_factors(legacy))
        return cls(a, b, bias).to(device)

    @property
    def k(self) -> int:
        """The inner size, without the indices whose column of a or row of b was empty."""
        return self.b.rows


class Embedding(Exact):
    def __init__(self, matrix: Matrix) -> None:
        super().__init__()
        self.matrix = matrix
        self.num_embeddings, self.embedding_dim = matrix.rows, matrix.columns

    def check(self, ids: Tensor) -> None:
        if ids.dtype not in (torch.int32, torch.int64):
            raise BadInput(f"token ids must be int64 or int32, not {ids.dtype}")
        for token in ids.flatten().tolist():
            if not 0 <= token < self.num_embeddings:
                raise BadInput(f"token id {token} is outside the vocabulary of {self.num_embeddings}")

    def forward(self, ids: Value) -> Value:
        if isinstance(ids, Tensor) and not torch.compiler.is_compiling():
            self.check(ids)
        return self.matrix.lookup(ids)


class RMSNorm(Exact):
    eps: Tensor

    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        if not arithmetic.TINY <= eps <= 1:
            raise BadInput(f"the norm's epsilon is {eps}; it must be between 2^-60 and 1")
        self.weight = nn.Parameter(exact_vector(weight, "the weight"), requires_grad=False)
        self.register_buffer("eps", torch.tensor([eps], dtype=torch.float32))

    def forward(self, x: Value) -> Value:
        x = _activations(x, self.weight.shape[0], self.weight.device)
        return ops(x).rms_norm(x, self.weight, self.eps)


class Rotary(Exact):
    frequencies: Tensor
    amplitude: Tensor

    def __init__(self, frequencies: Tensor, amplitude: Tensor) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("amplitude", amplitude)

    def forward(self, positions: Value) -> Value:
        return ops(positions).rotary(positions, self.frequencies, self.amplitude)
