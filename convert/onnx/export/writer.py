"""Writes ONNX nodes with Python's operators, so that an operation reads like its definition."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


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

    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[NodeProto] = []
        self.prefix = prefix  # of its values' names

    def loop(self, turns: Name, start: Name, turn: Callable[["Writer", Name, Name], Name]) -> Name:
        """`turn(body, i, value)` gives the next float32 value. It may use this graph's values, but not on the left of
        an operator, which would put the node here."""
        body, names = Writer(f"loop_{len(self.nodes)}_"), [f"loop_{len(self.nodes)}.{x}" for x in ("i", "on", "value")]
        result, goes_on = turn(body, Name(body, names[0]), Name(body, names[2])), body.Identity(Name(body, names[1]))
        kinds: list[Any] = [(TensorProto.INT64, []), (TensorProto.BOOL, []), (TensorProto.FLOAT, None)]
        inputs = [helper.make_tensor_value_info(name, *kind) for name, kind in zip(names, kinds, strict=True)]
        outputs = [
            helper.make_tensor_value_info(x.text, *kind) for x, kind in ((goes_on, kinds[1]), (result, kinds[2]))
        ]
        return self.Loop(turns, np.bool_(True), start, body=helper.make_graph(body.nodes, "turn", inputs, outputs))

    def choice(self, condition: Name, yes: Name, no: Name) -> Name:
        """One of two single values, as float32."""
        branches = {}
        for key, value in (("then_branch", yes), ("else_branch", no)):
            result = (body := Writer(f"{key}_{len(self.nodes)}_")).Cast(value, to=TensorProto.FLOAT)
            output = helper.make_tensor_value_info(result.text, TensorProto.FLOAT, [])
            branches[key] = helper.make_graph(body.nodes, key, [], [output])
        return self.If(condition, **branches)

    def _name(self, value: Any) -> str:
        if isinstance(value, Name):
            return value.text
        array = np.asarray(value, dtype=np.float32 if type(value) is float else None)
        return self.node("Constant", value=numpy_helper.from_array(array)).text

    def node(self, op: str, *inputs: Any, outputs: int | list[str] = 1, **attributes: Any) -> Any:
        names = [self._name(value) for value in inputs]
        if isinstance(outputs, int):
            outputs = [f"{self.prefix}{op.lower()}_{len(self.nodes)}{f'_{i}' if i else ''}" for i in range(outputs)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return Name(self, outputs[0]) if len(outputs) == 1 else [Name(self, name) for name in outputs]

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return lambda *inputs, **attributes: self.node(op, *inputs, **attributes)
