"""Writes ONNX nodes with Python's operators, so that an operation reads like its definition."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper


def _binary(op: str, swapped: bool = False) -> Callable[["Name", Any], "Name"]:
    return lambda self, other: self.graph.node(op, *((other, self) if swapped else (self, other)))


@dataclass(frozen=True, eq=False)
class Name:
    """A value in a graph."""

    graph: "Writer"
    text: str

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("Add", "Sub", "Mul", "Div"))
    __lt__, __le__, __and__ = map(_binary, ("Less", "LessOrEqual", "And"))
    __rtruediv__ = _binary("Div", swapped=True)

    def to(self, dtype: type) -> "Name":
        return self.graph.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class Writer:
    """A list of nodes. `graph.Max(x, 1.0)` adds one; floats become float32 constants, and ints int64."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []

    def _name(self, value: Any) -> str:
        if isinstance(value, Name):
            return value.text
        array = np.asarray(value, dtype=np.float32 if type(value) is float else None)
        return self.node("Constant", value=numpy_helper.from_array(array)).text

    def node(self, op: str, *inputs: Any, outputs: int | list[str] = 1, **attributes: Any) -> Any:
        names = [self._name(value) for value in inputs]
        if isinstance(outputs, int):
            outputs = [f"{op.lower()}_{len(self.nodes)}{f'_{i}' if i else ''}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return Name(self, outputs[0]) if len(outputs) == 1 else [Name(self, name) for name in outputs]

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return lambda *inputs, **attributes: self.node(op, *inputs, **attributes)
