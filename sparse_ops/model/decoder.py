"""The Llama decoder, written once. Every back end runs, records or exports these same lines."""

from itertools import islice

from torch import nn

from ..backends import ops
from ..batch import Batch, Value
from .exact import Exact
from .modules import Embedding, Linear, RMSNorm, Rotary


class HeadNorm(RMSNorm):
    """Qwen3's norm of each head of x [..., heads * dim]."""

    def forward(self, x: Value) -> Value:
        self.check_edits()
        return ops(x).head_norm(x, self.weight, self.eps)


class Attention(Exact):
    def __init__(
        self,
        index: int,
        head_dim: int,
        q_proj: Linear,
        k_proj: Linear,
        v_proj: Linear,
        o_proj: Linear,
        q_norm: RMSNorm | None = None,
        k_norm: RMSNorm | None = None,
    ) -> None:
        super().__init__()
        self.index, self.head_dim = index, head_dim
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = q_proj, k_proj, v_proj, o_proj
        self.q_norm, self.k_norm = q_norm, k_norm

    def forward(self, x: Value, cos_sin: Value, batch: Batch) -> Value:
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = ops(x).rotate(q, cos_sin), ops(x).rotate(k, cos_sin)
        if batch.past is not None:
            k, v = batch.past(self.index, k, v)
        return self.o_proj(ops(x).attend(q, k, v, batch, self.index, self.head_dim))


class MLP(Exact):
    def __init__(self, gate_proj: Linear, up_proj: Linear, down_proj: Linear) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj

    def forward(self, x: Value) -> Value:
        return self.down_proj(ops(x).gate(self.gate_proj(x), self.up_proj(x)))


class Block(Exact):
    def __init__(
        self, input_layernorm: RMSNorm, self_attn: Attention, post_attention_layernorm: RMSNorm, mlp: MLP
    ) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = input_layernorm, self_attn
        self.post_attention_layernorm, self.mlp = post_attention_layernorm, mlp

    def forward(self, x: Value, cos_sin: Value, batch: Batch) -> Value:
        x = ops(x).add(x, self.self_attn(self.input_layernorm(x), cos_sin, batch))
        return ops(x).add(x, self.mlp(self.post_attention_layernorm(x)))


class Decoder(Exact):
    def __init__(self, embed_tokens: Embedding, rotary_emb: Rotary, layers: list[Block], norm: RMSNorm) -> None:
        super().__init__()
        self.embed_tokens, self.rotary_emb = embed_tokens, rotary_emb
        self.layers, self.norm = nn.ModuleList(layers), norm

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
        x = tokens if embedded else self.embed_tokens(tokens)
        cos_sin = self.rotary_emb(batch.positions)
        for layer in islice(self.layers, depth):
            if states is not None:
                states.append(x)
            x = layer(x, cos_sin, batch)
        normed = self.norm(x)
        if states is not None:
            states += [x, normed]
        return normed
