"""The operators whose results were wrong in an earlier release, so that its receipts can say why they differ."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from onnx import TensorProto, shape_inference

from ..operators import OPERATORS
from .importing import OnnxModule
from .nodes import Graph, Node

Types = Mapping[str, int]  # of the values for which one is known
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


class Correction(NamedTuple):
    reason: str
    may_apply: Callable[[Node, Types], bool]


def _of_integers(node: Node, types: Types) -> bool:
    return types.get(node.inputs[0]) not in FLOATS


def _of_an_earlier_opset(node: Node, _: Types) -> bool:
    return node.function is not OPERATORS[node.op_type]


# By the last release that was wrong.
CORRECTED = {
    (0, 1, 0): {
        "Attention": Correction(
            "a mask whose last axis is 1 was padded instead of broadcast",
            lambda node, types: _of_an_earlier_opset(node, types) and any(node.inputs[3:4]),
        ),
        "Celu": Correction("a negative alpha gave a straight line", lambda x, _: x.attributes.get("alpha", 1) < 0),
        "Loop": Correction("with no turns, what it gathered had the wrong type and shape", lambda *_: True),
        "MatMulInteger": Correction("a vector with a zero point of shape [1] gave an extra axis", lambda *_: True),
        "PRelu": Correction("before opset 7, the slopes were not taken by channel", _of_an_earlier_opset),
        "QuantizeLinear": Correction(
            "the quotient was not rounded to the type of the scale",
            lambda node, types: types.get(node.inputs[1]) != TensorProto.FLOAT,
        ),
        **dict.fromkeys(
            ("Gemm", "Pow", "ReduceL2", "ReduceLogSumExp"), Correction("integers were rounded to float32", _of_integers)
        ),
    }
}


def _types(module: OnnxModule) -> Types:
    graph = shape_inference.infer_shapes(module.skeleton).graph
    inferred = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.value_info, *graph.output)}
    return inferred | {x.name: x.data_type for x in graph.initializer}


def corrected_since(module: OnnxModule, release: str) -> dict[str, str]:
    """The first output of each top-level node that is or contains such an operator, with what `release` got wrong."""
    numbers = tuple(int(part) for part in release.split(".")[:3] if part.isdecimal())
    corrections = {op: x for last, table in CORRECTED.items() if () < numbers <= last for op, x in table.items()}
    found, types = {}, _types(module) if corrections else {}
    for node in module.graph:
        for part in (x for x in node.modules() if isinstance(x, Node) and not isinstance(x.function, Graph)):
            # Inside a function or a subgraph, the same name may be another value.
            if (fix := corrections.get(part.op_type)) and fix.may_apply(part, types if part is node else {}):
                found[node.outputs[0]] = f"in {part.op_type}, {fix.reason}"
    return found
