"""A mixture of experts, in the place of a block's MLP."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import pad

from .. import formats
from ..backends import ops
from ..batch import Value
from ..factors import DoubleSparseLegacy, canonical_factors
from .exact import Exact
from .matrix import Matrix
from .modules import Linear, SparsifiedLinear
from .settings import Gated, Settings


class Experts(Gated):
    """Each layer holds the rows of one expert after another."""

    def __init__(self, gate_proj: Linear, up_proj: Linear, down_proj: Linear, curve: Tensor | None = None) -> None:
        super().__init__(curve)
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj

    def forward(self, x: Value, routes: Value) -> Value:
        hidden = self.gated(self.gate_proj(x, routes), self.up_proj(x, routes))
        return ops(x).mix(self.down_proj(hidden, routes), routes)


class Routing(Settings):
    """From the router's logits to each token's routes."""

    def __init__(self, chosen: int, among: int) -> None:
        super().__init__(chosen=chosen, among=among)

    def forward(self, logits: Value) -> Value:
        self.check_edits()
        return ops(logits).route(logits, self.numbers["chosen"], self.numbers["among"])


class Mixture(Exact):
    def __init__(self, routing: Routing, experts: Experts, **router: Linear) -> None:
        """The families differ in their name for the router."""
        super().__init__()
        ((self.router_name, layer),) = router.items()
        self.add_module(self.router_name, layer)
        self.routing, self.experts = routing, experts

    def forward(self, x: Value) -> Value:
        return self.experts(x, self.routing(getattr(self, self.router_name)(x)))


def stacked_factors(each: Sequence[DoubleSparseLegacy], bias: Tensor | None, bits: int) -> SparsifiedLinear:
    """One layer from each expert's factors. Empty inner indices bring them all to one size."""
    k, kind = max(x.k for x in each), formats.plain_format(True, bits)
    a_parts, b_parts = [], []
    for a, b in map(canonical_factors, each):
        a_parts.append(kind.encode(pad(a, (0, k - len(b))).contiguous()))
        b_parts.append(kind.encode(pad(b, (0, 0, 0, k - len(b)))))
    return SparsifiedLinear(Matrix(kind.joined(k, a_parts)), Matrix(kind.joined(each[0].n, b_parts)), bias, len(each))
