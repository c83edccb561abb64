"""The decoder, written once. Every back end runs, records or exports these same lines.

A part that a family lacks is None. The names are those of transformers.
"""

from collections.abc import Callable
from itertools import islice

from torch import Tensor, nn

from ..arithmetic import Scoring
from ..backends import ops
from ..batch import Batch, Value
from .exact import Exact
from .modules import Embedding, Linear, RMSNorm, Rotary
from .settings import Cap, Gated, Scale, Settings

ROPES = ("rotary_emb", "rotary_emb_local", None)  # the decoder's modules whose angles a block may take


def through(x: Value, *parts: Callable[[Value], Value] | None) -> Value:
    for part in parts:
        x = x if part is None else part(x)
    return x


def _cut(x: Value, *widths: int) -> list[Value]:
    return [ops(x).columns(x, sum(widths[:i]), width) for i, width in enumerate(widths)]


class HeadNorm(RMSNorm):
    """The norm of each run of x that is as long as its weight: a head, or in OLMo 2 all of them."""

    def forward(self, x: Value) -> Value:
        self.check_edits()
        return ops(x).head_norm(x, self.weight, self.eps)


class Attention(Settings):
    """It has `qkv_proj`, or else `q_proj`, `k_proj` and `v_proj`. `rope` is a place in `ROPES`, if not the first."""

    cap: Tensor | None
    sinks: Tensor | None

    def __init__(
        self,
        index: int,
        head_dim: int,
        scoring: Scoring,
        rope: int | None = None,
        q_norm: RMSNorm | None = None,
        k_norm: RMSNorm | None = None,
        q_scale: Scale | None = None,
        **projections: Linear,
    ) -> None:
        super().__init__(rope=rope, **scoring._asdict())
        self.index, self.head_dim, self.is_fused = index, head_dim, "qkv_proj" in projections
        for name, layer in projections.items():
            self.add_module(name, layer)
        self.q_norm, self.k_norm, self.q_scale = q_norm, k_norm, q_scale

    def _project(self, x: Value) -> list[Value]:
        if not self.is_fused:
            return [self.q_proj(x), self.k_proj(x), self.v_proj(x)]  # type: ignore[operator]
        queries: int = self.o_proj.in_features  # type: ignore[assignment,union-attr]
        keys: int = (self.qkv_proj.out_features - queries) // 2  # type: ignore[assignment,operator,union-attr]
        return _cut(self.qkv_proj(x), queries, keys, keys)  # type: ignore[operator]

    def forward(self, x: Value, cos_sin: Value | None, batch: Batch) -> Value:
        self.check_edits()
        q, k, v = self._project(x)
        q, k = through(q, self.q_norm), through(k, self.k_norm)
        if cos_sin is not None:
            q, k = ops(x).rotate(q, cos_sin, self.head_dim), ops(x).rotate(k, cos_sin, self.head_dim)
        if batch.past is not None:
            k, v = batch.past(self.index, k, v)
        q, scoring = through(q, self.q_scale), Scoring(self.numbers.get("window"), self.cap, self.sinks)
        return self.o_proj(ops(x).attend(q, k, v, batch, self.index, self.head_dim, scoring))  # type: ignore[operator]


class MLP(Gated):
    def __init__(self, gate_proj: Linear, up_proj: Linear, down_proj: Linear, curve: Tensor | None = None) -> None:
        super().__init__(curve)
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj

    def forward(self, x: Value) -> Value:
        return self.down_proj(self.gated(self.gate_proj(x), self.up_proj(x)))


class FusedMLP(Gated):
    def __init__(self, gate_up_proj: Linear, down_proj: Linear, curve: Tensor | None = None) -> None:
        super().__init__(curve)
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj

    def forward(self, x: Value) -> Value:
        inner = self.down_proj.in_features
        return self.down_proj(self.gated(*_cut(self.gate_up_proj(x), inner, inner)))


class Block(Exact):
    def __init__(
        self,
        self_attn: Attention,
        post_attention_layernorm: RMSNorm,
        mlp: nn.Module,
        input_layernorm: RMSNorm | None = None,
        pre_feedforward_layernorm: RMSNorm | None = None,
        post_feedforward_layernorm: RMSNorm | None = None,
        residual_scale: Scale | None = None,
    ) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = input_layernorm, self_attn
        self.post_attention_layernorm = post_attention_layernorm
        self.pre_feedforward_layernorm, self.mlp = pre_feedforward_layernorm, mlp
        self.post_feedforward_layernorm, self.residual_scale = post_feedforward_layernorm, residual_scale

    def forward(self, x: Value, cos_sin: Value | None, batch: Batch) -> Value:
        after_attention: RMSNorm | None = self.post_attention_layernorm
        before_mlp, after_mlp = self.pre_feedforward_layernorm, self.post_feedforward_layernorm
        if after_mlp is None:  # in a Llama, that name means the norm before the MLP
            after_attention, before_mlp = None, after_attention
        attended = self.self_attn(through(x, self.input_layernorm), cos_sin, batch)
        x = ops(x).add(x, through(attended, after_attention, self.residual_scale))
        return ops(x).add(x, through(x, before_mlp, self.mlp, after_mlp, self.residual_scale))


class Decoder(Exact):
    def __init__(
        self,
        embed_tokens: Embedding,
        rotary_emb: Rotary,
        layers: list[Block],
        norm: RMSNorm,
        rotary_emb_local: Rotary | None = None,
        input_scale: Scale | None = None,
        logit_scale: Scale | None = None,
        logit_cap: Cap | None = None,
    ) -> None:
        super().__init__()
        self.embed_tokens, self.rotary_emb = embed_tokens, rotary_emb
        self.layers, self.norm = nn.ModuleList(layers), norm
        self.rotary_emb_local, self.input_scale = rotary_emb_local, input_scale
        self.logit_scale, self.logit_cap = logit_scale, logit_cap

    def forward(
        self,
        tokens: Value,
        batch: Batch,
        embedded: bool = False,
        depth: int | None = None,
        states: list[Value] | None = None,
    ) -> Value:
        """`tokens` are ids [rows, length], or if `embedded`, their embeddings.

        Only the first `depth` blocks run. `states` collects each one's input, and then the norm's input and output.
        """
        x = through(tokens if embedded else self.embed_tokens(tokens), self.input_scale)
        rotaries = (self.rotary_emb, self.rotary_emb_local, None)  # as `ROPES` names them
        angles = [None if rotary is None else rotary(batch.positions) for rotary in rotaries]
        for layer in islice(self.layers, depth):
            if states is not None:
                states.append(x)
            x = layer(x, angles[_rope_of(layer)], batch)
        normed = self.norm(x)
        if states is not None:
            states += [x, normed]
        return normed

    def logits(self, head: Callable[[Value], Value], hidden: Value) -> Value:
        """As in transformers, what follows the head's product is no part of the head."""
        return through(hidden, head, self.logit_scale, self.logit_cap)


def _rope_of(layer: nn.Module) -> int:
    """A user may have wrapped a block, or its attention, in a module of their own."""
    return next((x.numbers.get("rope", 0) for x in layer.modules() if isinstance(x, Attention)), 0)
