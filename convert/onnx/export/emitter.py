"""The back end that answers each operation with a node, and so builds a model's ONNX graph."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from onnx import FunctionProto, helper
from torch import Tensor

from ....sparse_ops import BadInput, arithmetic
from ....sparse_ops.arithmetic import PLAIN, Scoring
from ....sparse_ops.batch import Batch
from ....sparse_ops.formats.low_bit import Int8
from ....sparse_ops.formats.packed import Packed
from ...digest import tensor_digest
from . import functions
from .weights import Weights
from .writer import Name, Writer

DOMAIN, IR_VERSION = "samebits", 9
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, arithmetic.VERSION)]


def define(function: Callable[..., Any]) -> FunctionProto:
    body, inputs = Writer(), list(inspect.signature(function).parameters)[1:]
    results = function(body, *(Name(body, name) for name in inputs))
    outputs = [result.text for result in (results if isinstance(results, tuple) else [results])]
    return helper.make_function(DOMAIN, function.__name__, inputs, outputs, body.nodes, OPSETS[:1])


def _check_rule(matrix: Packed) -> None:
    if type(matrix).quantise_input is not Packed.quantise_input:
        raise BadInput(f"an export has no function for the product of the format {type(matrix).__name__}")


def _calling(name: str) -> Any:
    """An operation that is one call of a local function."""
    return lambda self, *inputs: self._call(getattr(functions, name), *inputs)


class Emitter:
    def __init__(self, tensors: dict[str, Tensor], cached: bool, packed: bool = True) -> None:
        """If `cached`, attention reads the graph's `past_key_values` inputs, and makes its `present` outputs."""
        self.graph, self.cached = Writer(), cached
        self.weights = Weights(self.graph, self._call, tensors, packed)
        self.functions: dict[str, FunctionProto] = {}
        self.quantised: dict[Any, list[Name]] = {}  # by input, and by any column scales or order
        self.turned: dict[Name, int] = {}  # the width of each `cos_sin`

    def _call(self, function: Callable[..., Any], *inputs: Any) -> Any:
        name = function.__name__
        if name not in self.functions:
            self.functions[name] = define(function)
        inputs = tuple(self.weights.tensor(x) if isinstance(x, Tensor) else x for x in inputs)
        return self.graph.node(name, *inputs, outputs=len(self.functions[name].output), domain=DOMAIN)

    def _column_scales(self, matrix: Int8) -> Name:
        return self.weights.small(matrix, "column_scales", matrix.column_scales.float())

    def embed(self, ids: Name, matrix: Packed) -> Name:
        planes = self.weights.planes(matrix)
        if isinstance(matrix, Int8):
            return self._call(functions.ByteEmbed, ids, *planes, matrix.scales, self._column_scales(matrix))
        return self._call(functions.Lookup, ids, *planes, matrix.scales)

    def linear(self, x: Name, matrix: Packed, bias: Tensor | None) -> Name:
        y = self._byte_product(x, matrix) if isinstance(matrix, Int8) else self._product(x, matrix)
        return y if bias is None else y + self.weights.tensor(bias)

    def _byte_product(self, x: Name, matrix: Int8) -> Name:
        if (key := (x, tensor_digest(matrix.column_scales))) not in self.quantised:
            self.quantised[key] = self._call(functions.QuantiseBytes, x, self._column_scales(matrix))
        return self._call(functions.ByteLinear, *self.quantised[key], *self.weights.planes(matrix), matrix.scales)

    def _product(self, x: Name, matrix: Packed) -> Name:
        _check_rule(matrix)
        if (key := x if matrix.order is None else (x, "order", tensor_digest(matrix.order))) not in self.quantised:
            if matrix.order is not None:
                x = self.graph.Gather(x, self.weights.small(matrix, "order", matrix.order), axis=-1)
            self.quantised[key] = self._call(functions.Digits, x)
        return self._call(functions.Linear, *self.quantised[key], *self.weights.planes(matrix), matrix.scales)

    def indexed(self, x: Name, routes: Name, matrix: Packed, bias: Tensor | None, experts: int) -> Name:
        planes = self.weights.planes(matrix, experts)
        if isinstance(matrix, Int8):
            y = self._call(functions.ByteIndexed, x, routes, *planes, matrix.scales, self._column_scales(matrix))
        else:
            _check_rule(matrix)
            if matrix.order is not None:
                raise BadInput("an export takes only experts whose columns are in their order")
            y = self._call(functions.Indexed, x, routes, *planes, matrix.scales)
        return y if bias is None else self._call(functions.IndexedBias, y, routes, bias)

    rms_norm, head_norm, add, scale, cap, mix = map(
        _calling, ("RMSNorm", "HeadNorm", "Residual", "Scale", "Cap", "Mix")
    )

    def rotary(self, positions: Name, frequencies: Tensor, amplitude: Tensor) -> Name:
        self.turned[cos_sin := self._call(functions.Rotary, positions, frequencies, amplitude)] = 2 * len(frequencies)
        return cos_sin

    def rotate(self, x: Name, cos_sin: Name, head_dim: int | None = None) -> Name:
        if head_dim in (None, self.turned.get(cos_sin)):
            return self._call(functions.Rotate, x, cos_sin)
        return self._call(functions.RotatePart, x, cos_sin, [head_dim])

    def gate(self, x: Name, up: Name, curve: Tensor | None = None) -> Name:
        return self._call(functions.Gate, x, up) if curve is None else self._call(functions.CurvedGate, x, up, curve)

    def columns(self, x: Name, first: int, count: int) -> Name:
        return self.graph.Slice(x, [first], [first + count], [-1])

    def route(self, logits: Name, chosen: int, among: int) -> Name:
        return self._call(functions.Route, logits, [chosen], [among])

    def attend(
        self, q: Name, k: Name, v: Name, batch: Batch, layer: int, head_dim: int, scoring: Scoring = PLAIN
    ) -> Name:
        if batch.mask is None or batch.slots is not None or batch.starts is not None:
            raise BadInput("an export takes rows of one sequence each, with a mask")
        q, k, v = (self._call(functions.Heads, x, [head_dim]) for x in (q, k, v))
        if self.cached:
            k, v = (
                self.graph.Concat(Name(self.graph, f"past_key_values.{name}"), x, axis=2, outputs=[f"present.{name}"])
                for name, x in ((f"{layer}.key", k), (f"{layer}.value", v))
            )
        if all(setting is None for setting in scoring):
            return self._call(functions.Attend, q, k, v, batch.mask)
        sinks = scoring.sinks
        if sinks is None:
            sinks = self.graph.Expand(-math.inf, self.graph.Shape(q, start=1, end=2))
        given = (q, k, v, batch.mask, [scoring.window or arithmetic.MAX_KEYS], sinks)
        if scoring.cap is None:
            return self._call(functions.WindowAttend, *given)
        return self._call(functions.CappedAttend, *given, scoring.cap)
