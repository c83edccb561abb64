"""Our translations of the operators that torch's exporter gets wrong."""

import operator
from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset20
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

op: Any = opset20


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[Any, ...]:
    """Its own takes the running statistics even in training mode.

    Its other four results serve only torch's backward pass and its buffers, which the graph does not update.
    """
    scale, shift = (
        op.Expand(op.CastLike(default, x), op.Shape(mean)) if given is None else given
        for given, default in ((weight, 1.0), (bias, 0.0))
    )
    y = op.BatchNormalization(x, scale, shift, mean, variance, epsilon=eps, training_mode=int(training))
    return y[0] if training else y, *map(op.Identity, (mean, variance, mean, variance))


def _floor_divide(a: Any, b: Any) -> Any:
    """Of sizes. Its own rounds towards zero, which breaks `-(-n // k)`."""
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may see no key gives zeros, as in torch. Its own gives the mean of the values."""
    y = aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is None or attn_mask.dtype != TensorProto.BOOL:
        return y
    return op.Where(op.ReduceMax(attn_mask, [-1]), y, op.CastLike(0.0, y))


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten._native_batch_norm_legit_functional.default: _batch_norm,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    operator.floordiv: _floor_divide,
}
