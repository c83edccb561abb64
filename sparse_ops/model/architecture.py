"""What a model is made of, as data. Its names are transformers' own."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from .. import arithmetic
from ..arithmetic import Curve
from ..errors import BadInput
from ..routing import MAX_EXPERTS
from .decoder import ROPES
from .modules import Rotary
from .rope import make_rotary
from .settings import Cap, Gated, Scale, Settings, constant

EMBEDDING, HEAD, LAST_NORM = "model.embed_tokens", "lm_head", "model.norm"
ROTARY, LOCAL_ROTARY, _ = ROPES
MAX_ROWS = 2**24
STACKS = ("mlp.experts.gate_proj", "mlp.experts.up_proj", "mlp.experts.down_proj")


class Projection(NamedTuple):
    m: int  # in a mixture, of all the experts together
    n: int
    bias: bool = False


@dataclass(frozen=True)
class MixtureLayout:
    count: int
    chosen: int
    renormalised: bool  # the chosen experts' shares add up to 1
    router: str  # its name in a block
    style: str  # how transformers saves the experts: see convert/sources/experts.py

    def __post_init__(self) -> None:
        if self.count > MAX_EXPERTS:
            raise BadInput(f"a block has {self.count} experts; it may have at most {MAX_EXPERTS}")
        if not 0 < self.chosen <= self.count:
            raise BadInput(
                f"a token takes {self.chosen} of {self.count} experts; num_experts_per_tok must be 1 to that many"
            )

    @property
    def among(self) -> int:
        return self.chosen if self.renormalised else self.count


@dataclass(frozen=True)
class BlockLayout:
    projections: Mapping[str, Projection]
    norms: Mapping[str, int]  # the width of each; one inside `self_attn` works on each run of that width
    curve: Curve | None = None  # of its gate, if that is not SiLU
    window: int | None = None
    rotary: str | None = ROTARY
    experts: MixtureLayout | None = None

    def __post_init__(self) -> None:
        if self.window is not None and (type(self.window) is not int or self.window < 1):
            raise BadInput(f"the sliding window is {self.window!r}; it must be 1 token or more")
        if self.experts and (rows := max(x.m for x in self.projections.values())) > MAX_ROWS:
            raise BadInput(f"a layer's experts have {rows} rows together; they may have at most {MAX_ROWS}")

    @property
    def rope(self) -> int | None:
        return ROPES.index(self.rotary) or None

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Of the layers that calibration fits. A router is too small to gain, and one error in it costs much."""
        router = self.experts and self.experts.router
        return {name: (x.m, x.n) for name, x in self.projections.items() if name != router}


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    blocks: tuple[BlockLayout, ...]
    norm_eps: float
    ropes: Mapping[str, Mapping[str, Any]]  # each as transformers' `rope_parameters`, by its module's name
    max_positions: int
    tied: bool  # the head is the embedding
    turned: int | None = None  # of a head's columns, if RoPE leaves the others
    norm_offset: float = 0.0  # which transformers adds to a norm's weight, and which ours include
    sinks: bool = False
    context_limit: int = arithmetic.MAX_KEYS
    # Each of these is None where it would change nothing.
    embedding_scale: float | None = None  # of what the embedding looks up
    input_scale: float | None = None  # of that, or of embeddings that are given
    query_scale: float | None = None  # beside 1/√head_dim
    score_cap: float | None = None
    residual_scale: float | None = None
    logit_scale: float | None = None
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        if self.head_dim % 2 or not 0 < self.head_dim <= arithmetic.MAX_HEAD_DIM:
            most = arithmetic.MAX_HEAD_DIM
            raise BadInput(f"a head size of {self.head_dim} is unsupported; it must be even and at most {most}")
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise BadInput(f"{self.heads} heads cannot share {self.kv_heads} key heads evenly")
        if self.turned is not None and (self.turned % 2 or not 0 < self.turned < self.head_dim):
            raise BadInput(
                f"RoPE would turn {self.turned} of a head's {self.head_dim} columns; it must be an even part"
            )

    @property
    def windows(self) -> list[int | None]:
        return [block.window for block in self.blocks]

    def rotaries(self) -> dict[str, Rotary]:
        turned = self.turned or self.head_dim
        return {f"model.{name}": make_rotary(dict(x), turned, self.max_positions) for name, x in self.ropes.items()}

    def settings(self) -> dict[str, nn.Module]:
        """Modules that hold all the tensors which follow from the config alone, but for the norms' epsilons."""
        scales = {"embed_tokens.scale": self.embedding_scale, "input_scale": self.input_scale}
        scales["logit_scale"] = self.logit_scale
        found: dict[str, nn.Module] = {} if self.logit_cap is None else {"logit_cap": Cap(self.logit_cap)}
        for i, block in enumerate(self.blocks):
            inside, cap = f"layers.{i}", None if self.score_cap is None else constant(self.score_cap)
            scales |= {f"{inside}.self_attn.q_scale": self.query_scale, f"{inside}.residual_scale": self.residual_scale}
            found[f"{inside}.self_attn"] = Settings(rope=block.rope, window=block.window, cap=cap)
            found[f"{inside}.mlp{'.experts' if block.experts else ''}"] = Gated(block.curve and constant(*block.curve))
            if block.experts:
                found[f"{inside}.mlp.routing"] = Settings(chosen=block.experts.chosen, among=block.experts.among)
        found |= {name: Scale(factor) for name, factor in scales.items() if factor is not None}
        return {**self.rotaries(), **{f"model.{name}": x for name, x in found.items()}}

    def projections(self) -> dict[str, Projection]:
        """The blocks' linear layers, by module name."""
        return {
            f"model.layers.{i}.{name}": x for i, one in enumerate(self.blocks) for name, x in one.projections.items()
        }

    @cached_property
    def stacks(self) -> dict[str, MixtureLayout]:
        """Those of them that hold experts."""
        return {
            f"model.layers.{i}.{name}": x.experts for i, x in enumerate(self.blocks) if x.experts for name in STACKS
        }

    @cached_property
    def routers(self) -> set[str]:
        return {f"model.layers.{i}.{x.experts.router}" for i, x in enumerate(self.blocks) if x.experts}

    def experts_in(self, layer: str) -> int:
        """1 for an ordinary layer."""
        return self.stacks[layer].count if layer in self.stacks else 1

    def tables(self) -> dict[str, Projection]:
        """The embedding, and the head if it has a matrix of its own."""
        return dict.fromkeys([EMBEDDING] if self.tied else [EMBEDDING, HEAD], Projection(self.vocabulary, self.width))

    def layers(self) -> dict[str, Projection]:
        """All that have a matrix."""
        return self.projections() | self.tables()

    def norms(self) -> dict[str, int]:
        widths = {f"model.layers.{i}.{name}": x for i, one in enumerate(self.blocks) for name, x in one.norms.items()}
        return widths | {LAST_NORM: self.width}

    def sink_names(self) -> list[str]:
        return [f"model.layers.{i}.self_attn.sinks" for i in range(len(self.blocks) * self.sinks)]

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor of the stock model, by name, but with a layer's experts as one matrix."""
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (width,) for name, width in self.norms().items()}
        shapes |= {f"{name}.weight": (self.vocabulary, self.width) for name in (EMBEDDING, HEAD)}
        for name, (m, n, bias) in self.projections().items():
            shapes |= {f"{name}.weight": (m, n)} | ({f"{name}.bias": (m,)} if bias else {})
        return shapes | dict.fromkeys(self.sink_names(), (self.heads,))
