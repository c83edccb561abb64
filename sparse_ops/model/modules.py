"""The modules that hold weights. Each `forward` is one or two operations of the back end."""

from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import arithmetic, formats
from ..backends import ops
from ..batch import Value
from ..errors import BadInput
from ..factors import DoubleSparseLegacy, canonical_factors
from ..formats.packed import check_finite, check_form, check_ids
from .exact import Checked, Tensors
from .matrix import Matrix
from .settings import Scale
from .watched import ReadOnly


@torch.inference_mode(False)  # whose tensors count no writes
def exact_vector(x: Tensor, what: str) -> Tensor:
    """A norm weight or a bias, as the arithmetic wants it stored."""
    check_finite(x, what)
    return arithmetic.flush(x.detach().to("cpu", torch.float32))


def _check_vector(tensors: Tensors, name: str, length: int) -> None:
    check_form(name, tensors.get(name), torch.float32, length)
    check_finite(tensors[name].detach(), name)


def _check_epsilon(eps: float) -> None:
    if not arithmetic.TINY <= eps <= 1:
        raise BadInput(f"the norm's epsilon is {eps}; it must be between 2^-60 and 1")


def _activations(x: Value, width: int, device: torch.device) -> Value:
    if not isinstance(x, Tensor):
        return x
    if not x.is_floating_point() or x.ndim == 0 or x.shape[-1] != width:
        raise BadInput(f"the input is {x.dtype} {list(x.shape)}, but the layer takes floats of shape [..., {width}]")
    if x.device != device:
        raise BadInput(f"the input is on {x.device}, but the layer is on {device}")
    return (x.detach() if x.requires_grad else x).float()


class Weighted(Checked):
    """A layer whose `weight` is worked out from its matrices."""

    experts = 1  # whose rows follow one another in each matrix

    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in self._modules.values() if isinstance(matrix, Matrix)]

    @property
    def m(self) -> int:
        return self.matrices()[-1].rows

    @property
    def n(self) -> int:
        return self.matrices()[0].columns

    @property
    def density(self) -> float:
        """Stored values over m·n."""
        return sum(matrix.stored for matrix in self.matrices()) / (self.m * self.n)

    def to_dense(self) -> Tensor:
        """The m×n weight, in ordinary floating point."""
        each = [matrix.to_dense().unflatten(0, (self.experts, -1)) for matrix in reversed(self.matrices())]
        return reduce(torch.matmul, each).flatten(0, 1)

    @property
    def weight(self) -> Tensor:
        """`to_dense`, to be read only."""
        first, *others = self.matrices()
        return ReadOnly.of(self.to_dense()) if others else first.read_only()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif value is not self.weight:  # a tied head may be tied again
            raise BadInput("the layer stores integers, so its weight cannot be set; replace the whole layer")

    def check_tensors(self, tensors: Tensors) -> None:
        if tensors.get("bias") is not None:
            _check_vector(tensors, "bias", self.m)


class Linear(Weighted):
    """What the two kinds of linear layer share: [..., n] to float32 [..., m] through a chain of matrices."""

    bias: Tensor | None

    def __init__(self, bias: Tensor | None, experts: int, **matrices: Matrix) -> None:
        """The matrices in the order in which they are applied."""
        super().__init__()
        self.experts = experts
        for name, matrix in matrices.items():
            self.add_module(name, matrix)
        if bias is None:
            self.register_buffer("bias", None)  # so that one that is set later is hashed and saved
        elif bias.shape == (self.m,):
            self.register_buffer("bias", exact_vector(bias, "the bias"))
        else:
            raise BadInput(f"the bias has shape {list(bias.shape)}, but the layer has {self.m} outputs")

    out_features, in_features = Weighted.m, Weighted.n

    def forward(self, x: Value, routes: Value | None = None) -> Value:
        """With `routes`, each token gets the outputs of its chosen experts, side by side."""
        chain, bias = self.matrices(), self.bias
        if bias is not None:
            self.check_edits()
        if routes is not None:
            for matrix in chain:
                x = matrix.indexed(x, routes, bias if matrix is chain[-1] else None, self.experts)
            return x
        if self.experts > 1:
            raise BadInput(f"the layer holds {self.experts} experts, so it needs each token's routes too")
        x = _activations(x, chain[0].columns, chain[0].device)
        for matrix in chain[:-1]:
            x = matrix.product(x, None)
        return chain[-1].product(x, bias)


class DenseLinear(Linear):
    matrix: Matrix

    def __init__(self, matrix: Matrix, bias: Tensor | None = None, experts: int = 1) -> None:
        super().__init__(bias, experts, matrix=matrix)

    @classmethod
    def from_weight(cls, weight: Tensor, bias: Tensor | None = None, bits: int = 16) -> Self:
        return cls(Matrix(formats.quantise(weight, sparse=False, bits=bits)), bias)


class SparsifiedLinear(Linear):
    """`a @ (b @ x) + bias` with both factors sparse: a is m×k and b is k×n."""

    a: Matrix
    b: Matrix

    def __init__(self, a: Matrix, b: Matrix, bias: Tensor | None = None, experts: int = 1) -> None:
        if a.columns * experts != b.rows:
            raise BadInput(f"a has {a.columns} columns, but b has {b.rows} rows")
        super().__init__(bias, experts, b=b, a=a)

    @classmethod
    def from_legacy(
        cls,
        legacy: DoubleSparseLegacy,
        device: torch.device | str = "cpu",
        bias: Tensor | None = None,
        bits: int = 16,
    ) -> Self:
        a, b = (Matrix(formats.quantise(factor, sparse=True, bits=bits)) for factor in canonical_factors(legacy))
        return cls(a, b, bias).to(device)

    @property
    def k(self) -> int:
        """The inner size, without the indices whose column of a or row of b was empty."""
        return self.a.columns


class Embedding(Weighted):
    def __init__(self, matrix: Matrix, scale: Scale | None = None) -> None:
        if matrix.packed.order is not None:
            raise BadInput("an embedding's columns must be in their order")
        super().__init__()
        self.matrix, self.scale = matrix, scale
        self.num_embeddings, self.embedding_dim = matrix.rows, matrix.columns

    def check(self, ids: Tensor) -> None:
        check_ids(ids, self.num_embeddings)

    def forward(self, ids: Value) -> Value:
        if isinstance(ids, Tensor) and not torch.compiler.is_compiling():
            self.check(ids)
        rows = self.matrix.lookup(ids)
        return rows if self.scale is None else self.scale(rows)


class RMSNorm(Checked):
    eps: Tensor

    def __init__(self, weight: Tensor, eps: float) -> None:
        super().__init__()
        _check_epsilon(eps)
        self.width = len(weight)
        self.weight = nn.Parameter(exact_vector(weight, "the weight"), requires_grad=False)
        self.register_buffer("eps", torch.tensor([eps], dtype=torch.float32))

    def check_tensors(self, tensors: Tensors) -> None:
        _check_vector(tensors, "weight", self.width)
        _check_vector(tensors, "eps", 1)
        _check_epsilon(float(tensors["eps"]))

    def forward(self, x: Value) -> Value:
        self.check_edits()
        weight = self.weight
        return ops(x).rms_norm(_activations(x, self.width, weight.device), weight, self.eps)


class Rotary(Checked):
    frequencies: Tensor
    amplitude: Tensor

    def __init__(self, frequencies: Tensor, amplitude: Tensor) -> None:
        super().__init__()
        self.pairs = len(frequencies)
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("amplitude", amplitude)

    def check_tensors(self, tensors: Tensors) -> None:
        _check_vector(tensors, "frequencies", self.pairs)
        _check_vector(tensors, "amplitude", 1)

    def forward(self, positions: Value) -> Value:
        self.check_edits()
        return ops(positions).rotary(positions, self.frequencies, self.amplitude)
