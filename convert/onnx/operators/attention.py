"""Attention and RotaryEmbedding."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from ....sparse_ops.general import functions, layers
from ....sparse_ops.general import operations as exact
from ....sparse_ops.general.windows import padded
from .indexing import gather
from .table import before_opset, in_float32, operator


def _heads(x: Tensor, count: int) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(2, (count, -1)).transpose(1, 2)


@operator("Attention")
@in_float32
def attention(
    query: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    softmax_precision: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v = _heads(query, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    own, keys = torch.arange(q.shape[2], device=q.device)[:, None], k.shape[2]
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
        own, keys = own + past_key.shape[2], k.shape[2]
    raw = layers.grouped_matmul(q, k.mT) * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    scores = capped = exact.apply(raw * (1 / softcap), functions.tanh) * softcap if softcap else raw

    places = torch.arange(keys, device=q.device)
    hidden = places < 0
    if lengths is not None:
        own, hidden = own + lengths.view(-1, 1, 1, 1) - q.shape[2], places >= lengths.view(-1, 1, 1, 1)
    if is_causal or right_window_size >= 0:
        hidden = hidden | (places > own + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        hidden = hidden | (places < own - left_window_size)
    if mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~padded(mask, [0], [keys - mask.shape[-1]])
    elif mask is not None:
        scores = exact.add(scores, padded(mask.float(), [0], [keys - mask.shape[-1]], -math.inf))
    scores = scores.masked_fill(hidden, -math.inf)

    chances = layers.masked_softmax(scores)
    y = layers.grouped_matmul(chances, v)
    y = y if query.ndim == 4 else y.transpose(1, 2).flatten(2)
    return y, k, v, (raw, capped, scores, chances)[qk_matmul_output_mode]


@before_opset(24, "Attention")
def attention_without_padding(
    query: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *past: Tensor | None, **attributes: Any
) -> Any:
    """A mask whose last axis is 1 broadcasts. Later opsets pad it like any short one, as ONNX's reference does."""
    if mask is not None and mask.shape[-1:] in ((), (1,)):
        keys = sum(x.shape[-2] for x in (k, *past[:1]) if x is not None)
        mask = exact.expand(mask, (*mask.shape[:-1], keys))
    return attention(query, k, v, mask, *past, **attributes)


@operator("RotaryEmbedding")
@in_float32
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    cos, sin = ((wave if positions is None else gather(wave, positions)).unsqueeze(1) for wave in (cos, sin))
    pairs = heads[..., :width].unflatten(3, (-1, 2) if interleaved else (2, -1))
    axis = 4 if interleaved else 3
    turned = torch.stack(layers.rotate(pairs.select(axis, 0), pairs.select(axis, 1), cos, sin), axis)
    y = torch.cat([turned.flatten(3), heads[..., width:]], 3)
    return y if x.ndim == 4 else y.transpose(1, 2).flatten(2)
