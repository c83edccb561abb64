"""What a model is made of, as data. Its names are transformers' own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import arithmetic
from ..errors import BadInput
from .modules import Rotary
from .rope import make_rotary

EMBEDDING, HEAD, LAST_NORM, ROTARY = "model.embed_tokens", "lm_head", "model.norm", "model.rotary_emb"


class Projection(NamedTuple):
    m: int
    n: int
    bias: bool = False


@dataclass(frozen=True)
class BlockLayout:
    projections: Mapping[str, Projection]
    norms: Mapping[str, int]  # the width of each; one inside `self_attn` works on each head
    activation: str
    window: int | None  # no kernel slides, so this limits the context

    def __post_init__(self) -> None:
        if self.activation not in ("silu", "swish"):
            raise BadInput(f"the activation '{self.activation}' is unsupported; only SiLU works")

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        return {name: (x.m, x.n) for name, x in self.projections.items()}


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    blocks: tuple[BlockLayout, ...]
    norm_eps: float
    rope: Mapping[str, Any]  # as transformers' `rope_parameters`
    max_positions: int
    tied: bool  # the head is the embedding

    def __post_init__(self) -> None:
        if self.head_dim % 2 or not 0 < self.head_dim <= arithmetic.MAX_HEAD_DIM:
            most = arithmetic.MAX_HEAD_DIM
            raise BadInput(f"a head size of {self.head_dim} is unsupported; it must be even and at most {most}")
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise BadInput(f"{self.heads} heads cannot share {self.kv_heads} key heads evenly")

    def rotary(self) -> Rotary:
        return make_rotary(dict(self.rope), self.head_dim, self.max_positions)

    def projections(self) -> dict[str, Projection]:
        """The blocks' linear layers, by module name."""
        return {
            f"model.layers.{i}.{name}": x for i, one in enumerate(self.blocks) for name, x in one.projections.items()
        }

    def tables(self) -> dict[str, Projection]:
        """The embedding, and the head if it has a matrix of its own."""
        return dict.fromkeys([EMBEDDING] if self.tied else [EMBEDDING, HEAD], Projection(self.vocabulary, self.width))

    def layers(self) -> dict[str, Projection]:
        """All that have a matrix."""
        return self.projections() | self.tables()

    def norms(self) -> dict[str, int]:
        widths = {f"model.layers.{i}.{name}": x for i, one in enumerate(self.blocks) for name, x in one.norms.items()}
        return widths | {LAST_NORM: self.width}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor of the stock model, by name."""
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (width,) for name, width in self.norms().items()}
        shapes |= {f"{name}.weight": (self.vocabulary, self.width) for name in (EMBEDDING, HEAD)}
        for name, (m, n, bias) in self.projections().items():
            shapes |= {f"{name}.weight": (m, n)} | ({f"{name}.bias": (m,)} if bias else {})
        return shapes
