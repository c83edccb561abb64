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

__all__ = ["DTYPES", "KEEP_FLOAT64", "OPERATORS", "refusal"]
