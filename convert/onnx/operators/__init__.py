"""ONNX's operators over the exact arithmetic. Each file adds its own to `OPERATORS`."""

from . import (  # noqa: F401
    attention,
    control,
    elementwise,
    indexing,
    movement,
    normalising,
    products,
    quantised,
    recurrent,
    reductions,
    resizing,
    spatial,
)
from .table import DTYPES, OPERATORS, refusal

# These take float64 as it is. The others would compute it at float32's precision.
KEEP_FLOAT64 = {
    *(
        name
        for name, f in OPERATORS.items()
        if f.__module__ in (control.__name__, indexing.__name__, movement.__name__)
    ),
    *("Abs", "Neg", "Floor", "Ceil", "Round", "Sign", "IsNaN", "IsInf", "Cast", "CastLike", "Where", "Clip", "Relu"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Reciprocal", "Max", "Min", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not"),
}

# These only move or convert one tensor, or pass tensors on. The others widen 16-bit floats, and give float32.
KEEP_16_BITS = {
    *(name for name, f in OPERATORS.items() if f.__module__ == control.__name__),
    *("Identity", "Shape", "Size", "Transpose", "Flatten", "Expand", "Tile", "Reshape", "Squeeze", "Unsqueeze"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND"),
    *("Cast", "CastLike", "QuantizeLinear", "DequantizeLinear"),
}
# These may be given a `Deferred`, and the next may give one.
ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Reciprocal", "Pow", "Relu", "Gelu", "Where", "IsNaN", "BatchNormalization"),
    *elementwise.FORMULAS,
}
END_ELEMENTWISE = {"Conv", "Gemm", "LayerNormalization", "RMSNormalization", "MaxPool", "Softmax"}

__all__ = ["DTYPES", "ELEMENTWISE", "END_ELEMENTWISE", "KEEP_16_BITS", "KEEP_FLOAT64", "OPERATORS", "refusal"]
