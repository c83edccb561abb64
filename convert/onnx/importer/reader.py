"""Reads a model's nodes into modules, and notes everything in it that cannot be made reproducible."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from torch import Tensor

from ....sparse_ops import BadInput
from ..operators import DTYPES, KEEP_FLOAT64, OPERATORS, refusal
from ..operators.table import EARLIER, Declared, signature
from ..tensors import drop_data, external_place, raw_bytes, read_tensor
from .nodes import Graph, Node

NEWEST_OPSET = 29  # a later one may change what an operator means
STANDARD = ("", "ai.onnx")
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
# Before opset 7. Without an `axis`, which is refused, that broadcasting is today's.
IDLE = ("broadcast", "consumed_inputs", "output_sequence")
CONSTANT_FORMS = {"value_int": torch.int64, "value_float": torch.float32}

Bound = Mapping[str, AttributeProto]  # the attributes of the call that a function's body is being read for


def standard_opset(imports: Iterable[Any]) -> int | None:
    return max((entry.version for entry in imports if entry.domain in STANDARD), default=None)


class Reader:
    def __init__(self, model: ModelProto, path: Path) -> None:
        self.path, self.opset = path, standard_opset(model.opset_import) or NEWEST_OPSET
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.refused: Counter[str] = Counter()
        self._gives_float64 = any(x.type.tensor_type.elem_type == TensorProto.DOUBLE for x in model.graph.output)
        self.types: set[torch.dtype | None] = set()  # all that it has met
        self._calls: list[tuple[str, str, str]] = []
        if self.opset > NEWEST_OPSET:
            raise BadInput(f"it uses opset {self.opset}, and this samebits knows those up to {NEWEST_OPSET}")

    def finish(self) -> None:
        if self.refused:
            listed = (what + (f" ({count} times)" if count > 1 else "") for what, count in sorted(self.refused.items()))
            raise BadInput(f"samebits cannot make these reproducible: {', '.join(listed)}")

    def accepts_type(self, code: int) -> bool:
        self.types.add(DTYPES.get(code))
        if code not in DTYPES:
            name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)
            self.refused[f"tensors of type {name.lower()}"] = 1
        return code in DTYPES

    def check_value(self, value: ValueInfoProto) -> None:
        """An input or output of the model."""
        if (kind := value.type.WhichOneof("value")) not in ("tensor_type", None):
            self.refused[f"an input or output of {str(kind).removesuffix('_type')} type"] = 1
        elif value.type.tensor_type.elem_type:
            self.accepts_type(value.type.tensor_type.elem_type)

    def tensor(self, proto: TensorProto) -> Tensor:
        return read_tensor(proto, self.path) if self.accepts_type(proto.data_type) else torch.empty(0)

    def _constant(self, proto: TensorProto) -> Tensor:
        tensor = self.tensor(proto)
        if external_place(proto):  # it is kept in the graph, so that the model can be saved elsewhere
            drop_data(proto)
            proto.raw_data = raw_bytes(tensor).tobytes()
        return tensor

    def _subgraph(self, proto: GraphProto, prefix: str, bound: Bound) -> Graph:
        self.refused.update("a sparse initializer" for _ in proto.sparse_initializer)
        constants = [
            Node(prefix + x.name, "Constant", OPERATORS["Constant"], [], [x.name], {"value": self._constant(x)})
            for x in proto.initializer
        ]
        nodes = [*constants, *self.nodes(proto.node, prefix, bound)]
        graph = Graph([x.name for x in proto.input], nodes, [x.name for x in proto.output])
        graph.declared = [Declared.of(x) for x in proto.output]
        return graph

    def _attribute(self, key: str, proto: AttributeProto, prefix: str, bound: Bound) -> Any:
        if proto.type == AttributeProto.GRAPH:
            return self._subgraph(proto.g, f"{prefix}/{key}/", bound)
        if proto.type == AttributeProto.TENSOR:
            return self._constant(proto.t)
        value = helper.get_attribute_value(proto)
        if key in TYPE_ATTRIBUTES and value:
            self.accepts_type(value)
        if proto.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _call(self, key: tuple[str, str, str], name: str, given: Bound) -> Graph:
        if key in self._calls:
            raise BadInput(f"the local function {key[1]} calls itself")
        function, opset = self.functions[key], self.opset
        self._calls.append(key)
        self.opset = standard_opset(function.opset_import) or opset
        nodes = self.nodes(function.node, f"{name}/", {x.name: x for x in function.attribute_proto} | dict(given))
        self.opset = opset
        self._calls.pop()
        graph = Graph(function.input, nodes, function.output)
        if graph.captured and not self.refused:
            raise BadInput(f"the local function {key[1]} reads '{next(iter(graph.captured))}', which nothing gives")
        return graph

    def node(self, proto: NodeProto, prefix: str = "", bound: Bound | None = None) -> Node | None:
        """None if it is refused."""
        bound, op, name = bound or {}, proto.op_type, prefix + (proto.name or next(iter(proto.output), ""))
        given = {x.name: bound.get(x.ref_attr_name) if x.ref_attr_name else x for x in proto.attribute}
        present = {key: x for key, x in given.items() if x is not None}
        if (key := (proto.domain, op, proto.overload)) in self.functions:
            return Node(name, op, self._call(key, name, present), proto.input, proto.output, {})
        attributes = {key: self._attribute(key, x, name, bound) for key, x in present.items()}
        if proto.domain not in STANDARD or op not in OPERATORS:
            self.refused[op if proto.domain in STANDARD else f"{proto.domain}.{op}"] += 1
            return None
        for form in [key for key in attributes if op == "Constant" and key.removesuffix("s") in CONSTANT_FORMS]:
            dtype = CONSTANT_FORMS[form.removesuffix("s")]
            attributes["value"] = torch.tensor(attributes.pop(form), dtype=dtype, device="cpu")
        function = OPERATORS[op]
        attributes = {key: x for key, x in attributes.items() if key not in IDLE and (key, x) != ("is_test", 1)}
        if reason := refusal(op, len(proto.input), attributes):
            self.refused[f"{op} with {reason}"] += 1
            return None
        if self._gives_float64 and op not in KEEP_FLOAT64:
            self.refused[f"{op} in a model that gives float64"] += 1
        context = {"opset": self.opset, "outputs": len(proto.output)}
        attributes |= {key: value for key, value in context.items() if key in signature(function).parameters}
        if op in EARLIER and self.opset < EARLIER[op][0]:
            function = EARLIER[op][1]
        return Node(name, op, function, proto.input, proto.output, attributes)

    def nodes(self, protos: Sequence[NodeProto], prefix: str, bound: Bound) -> list[Node]:
        return [node for proto in protos if (node := self.node(proto, prefix, bound)) is not None]
