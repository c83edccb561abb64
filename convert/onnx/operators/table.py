"""The one table of operators.

An operator is a function. Its positional parameters are the node's inputs, and its attributes arrive by name, so the
signature says what is supported: any other attribute, or a value outside a `Literal`, is refused at load. A function
that names `opset`, `outputs` (their count), `device` or `training` is given them.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from typing import Any, Literal, NamedTuple, Self, get_args, get_origin

import torch
from onnx import TensorProto, ValueInfoProto
from torch import Tensor

from ....sparse_ops import BadInput

Operator = Callable[..., Any]
Ints = Tensor | Sequence[int]  # many attributes became inputs in later opsets

OPERATORS: dict[str, Operator] = {}
EARLIER: dict[str, tuple[int, Operator]] = {}  # what an operator meant before an opset
DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.INT64: torch.int64,
    TensorProto.INT32: torch.int32,
    TensorProto.INT16: torch.int16,
    TensorProto.INT8: torch.int8,
    TensorProto.UINT8: torch.uint8,
    TensorProto.BOOL: torch.bool,
}


class Declared(NamedTuple):
    """What a subgraph says about one of its outputs."""

    dtype: torch.dtype | None
    shape: tuple[int, ...] | None  # a free axis is 0

    @classmethod
    def of(cls, value: ValueInfoProto) -> Self:
        kind = value.type.tensor_type
        shape = tuple(max(0, x.dim_value) for x in kind.shape.dim)
        return cls(DTYPES.get(kind.elem_type), shape if kind.HasField("shape") else None)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same on every device: 16-bit floats are reached through float32, and a float saturates as an integer."""
    if x.dtype == dtype:
        return x
    if dtype in (torch.float16, torch.bfloat16):
        x = x.float()
    elif x.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        limits, wide = torch.iinfo(dtype), x.double().nan_to_num()
        return torch.where(
            wide >= float(limits.max), limits.max, wide.clamp(float(limits.min), 2.0**63 - 1024).to(dtype)
        )
    return x.to(dtype)


def in_float32(function: Operator) -> Operator:
    """Floats of any type are computed as float32, and the results take the first input's type."""

    @wraps(function)
    def run(*inputs: Any, **attributes: Any) -> Any:
        dtype = inputs[0].dtype
        result = function(*(x.float() if x is not None and x.is_floating_point() else x for x in inputs), **attributes)
        if dtype == torch.float32:
            return result
        results = result if isinstance(result, tuple) else (result,)
        return tuple(cast(y, dtype) if y.is_floating_point() else y for y in results)

    return run


def operator(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def before_opset(opset: int, name: str) -> Callable[[Operator], Operator]:
    """It takes what the present operator does. Unlike an `opset` parameter, it leaves stored model hashes alone."""

    def register(function: Operator) -> Operator:
        EARLIER[name] = opset, function
        return function

    return register


def ints(x: Ints | None) -> list[int]:
    return [] if x is None else x.flatten().tolist() if isinstance(x, Tensor) else list(x)


def wrapped(indices: Tensor, size: int) -> Tensor:
    """Checked, and counted from 0. On a GPU, an index out of range would end the process."""
    if indices.numel():
        low, high = map(int, indices.aminmax())
        if low < -size or high >= size:
            raise BadInput(f"the index {high if high >= size else low} is outside an axis of size {size}")
        if low < 0:
            return indices.long() % size
    return indices.long()


signature = cache(inspect.signature)


def refusal(op: str, inputs: int, attributes: Mapping[str, Any]) -> str | None:
    """Why the table cannot stand for such a node."""
    function, dilated = OPERATORS[op], set(attributes.get("dilations", [1])) != {1}
    if op == "AveragePool" and dilated and attributes.get("ceil_mode") and attributes.get("count_include_pad"):
        return "dilations, ceil_mode and count_include_pad together, on which ONNX and ONNX Runtime disagree"
    if odd := {name.capitalize() for name in attributes.get("activations", ())} - {"Relu", "Sigmoid", "Tanh"}:
        return f"the activation {min(odd)}"
    parameters = signature(function).parameters
    for name, value in attributes.items():
        if name not in parameters:
            return f"the attribute {name}"
        allowed = parameters[name].annotation
        if get_origin(allowed) is Literal and value not in get_args(allowed):
            return f"{name}={value!r}"
    try:
        signature(function).bind(*[None] * inputs, **attributes)
    except TypeError as error:
        return f"{inputs} inputs ({error})"
    return None
