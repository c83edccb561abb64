"""The back end that answers each operation with a node, and so builds a model's ONNX graph."""

import inspect
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnx import FunctionProto, ModelProto, TensorProto, helper
from torch import Tensor

from ....sparse_ops import BadInput, arithmetic, use_backend
from ....sparse_ops.arithmetic import PLAIN, Scoring
from ....sparse_ops.batch import Batch
from ....sparse_ops.formats.low_bit import Int8
from ....sparse_ops.formats.packed import Packed, padded, row_chunks
from ...checkpoint.assemble import named_tensors
from ...checkpoint.layout import context_limit, old_window
from ...digest import tensor_digest
from ...hf import SamebitsForCausalLM
from . import functions
from .writer import Name, Writer

DOMAIN, IR_VERSION = "samebits", 9
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, arithmetic.VERSION)]
PRODUCT_COLUMNS = 2**15  # 255 · 255 · 2^15 fits int32

Initializers = dict[str, onnx_ir.TensorProtocol]


def define(function: Callable[..., Any]) -> FunctionProto:
    body, inputs = Writer(), list(inspect.signature(function).parameters)[1:]
    results = function(body, *(Name(body, name) for name in inputs))
    outputs = [result.text for result in (results if isinstance(results, tuple) else [results])]
    return helper.make_function(DOMAIN, function.__name__, inputs, outputs, body.nodes, OPSETS[:1])


def _check_rule(matrix: Packed) -> None:
    if type(matrix).quantise_input is not Packed.quantise_input:
        raise BadInput(f"an export has no function for the product of the format {type(matrix).__name__}")


def _planes(matrix: Packed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The high and low bytes [columns, rows] of `integers + 2^15`, and 2^15 times each row's sum."""
    high, low = (np.empty((matrix.columns, matrix.rows), np.uint8) for _ in range(2))
    offsets = np.empty(matrix.rows, np.float64)
    for rows in row_chunks(matrix.rows, matrix.columns):
        integers = matrix.integers(rows).cpu().T.contiguous().numpy()
        high[:, rows], low[:, rows] = (integers >> 8) + 128, integers & 255
        offsets[rows] = integers.sum(0, dtype=np.int64) * 2**15
    return high, low, offsets


def _bytes(matrix: Int8) -> onnx_ir.TensorProtocol:
    """`integers + 128`, as [padded columns, rows]."""
    plane = np.empty((padded(matrix.columns), matrix.rows), np.uint8)
    for rows in row_chunks(matrix.rows, matrix.columns):
        plane[:, rows] = (matrix.integers(rows) + 128).to("cpu", torch.uint8).T.contiguous().numpy()
    return onnx_ir.tensor(plane)


def _by_expert(plane: np.ndarray, experts: int) -> onnx_ir.TensorProtocol:
    """[..., rows] as [experts, ..., each one's rows]."""
    return onnx_ir.tensor(np.ascontiguousarray(np.moveaxis(plane.reshape(*plane.shape[:-1], experts, -1), -2, 0)))


def _calling(name: str) -> Any:
    """An operation that is one call of a local function."""
    return lambda self, *inputs: self._call(getattr(functions, name), *inputs)


class Emitter:
    def __init__(self, tensors: dict[str, Tensor], cached: bool) -> None:
        """If `cached`, attention reads the graph's `past_key_values` inputs, and makes its `present` outputs."""
        self.graph, self.cached, self._planes = Writer(), cached, lru_cache(maxsize=1)(_planes)
        self.names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        self.initializers: Initializers = {}
        self.functions: dict[str, FunctionProto] = {}
        self.quantised: dict[Any, list[Name]] = {}  # by input, and by any column scales or order
        self.turned: dict[Name, int] = {}  # the width of each `cos_sin`

    def _call(self, function: Callable[..., Any], *inputs: Any) -> Any:
        name = function.__name__
        if name not in self.functions:
            self.functions[name] = define(function)
        inputs = tuple(self._tensor(x) if isinstance(x, Tensor) else x for x in inputs)
        return self.graph.node(name, *inputs, outputs=len(self.functions[name].output), domain=DOMAIN)

    def _tensor(self, tensor: Tensor) -> Name:
        name = self.names[tensor.data_ptr()]
        self.initializers[name] = onnx_ir.tensor(tensor.detach().cpu().numpy())
        return Name(self.graph, name)

    def _lazy(self, matrix: Packed, name: str, make: Callable[[], Any], dtype: Any, shape: list[int]) -> Name:
        """It is worked out only as it is written, so that no two matrices are held at once."""
        name = self.names[matrix.scales.data_ptr()].removesuffix("scales") + name
        self.initializers.setdefault(name, onnx_ir.LazyTensor(make, dtype, onnx_ir.Shape(shape), name=name))
        return Name(self.graph, name)

    def _plane(self, matrix: Packed, name: str, index: int, run: slice) -> Name:
        """A part of `_planes`."""
        shape = [len(range(matrix.columns)[run]), matrix.rows] if index < 2 else [matrix.rows]
        dtype = onnx_ir.DataType.UINT8 if index < 2 else onnx_ir.DataType.DOUBLE
        return self._lazy(matrix, name, lambda: onnx_ir.tensor(self._planes(matrix)[index][run]), dtype, shape)

    def _bytes(self, matrix: Int8) -> Name:
        shape = [padded(matrix.columns), matrix.rows]
        return self._lazy(matrix, "bytes", partial(_bytes, matrix), onnx_ir.DataType.UINT8, shape)

    def _column_scales(self, matrix: Int8) -> Name:
        scales = onnx_ir.tensor(matrix.column_scales.float().cpu().numpy())
        return self._lazy(matrix, "column_scales", lambda: scales, scales.dtype, [matrix.columns])

    def _in_order(self, x: Name, matrix: Packed) -> Name:
        if matrix.order is None:
            return x
        order = onnx_ir.tensor(matrix.order.cpu().numpy())
        return self.graph.Gather(x, self._lazy(matrix, "order", lambda: order, order.dtype, [matrix.columns]), axis=-1)

    def _runs(self, matrix: Packed) -> list[tuple[Name, Name]]:
        """The two planes of each run of columns."""
        runs = enumerate(slice(x, x + PRODUCT_COLUMNS) for x in range(0, matrix.columns, PRODUCT_COLUMNS))
        return [(self._plane(matrix, f"high.{i}", 0, x), self._plane(matrix, f"low.{i}", 1, x)) for i, x in runs]

    def embed(self, ids: Name, matrix: Packed) -> Name:
        if isinstance(matrix, Int8):
            return self._call(functions.ByteEmbed, ids, self._bytes(matrix), matrix.scales, self._column_scales(matrix))
        parts = [self._call(functions.Embed, ids, *planes, matrix.scales) for planes in self._runs(matrix)]
        return parts[0] if len(parts) == 1 else self.graph.Concat(*parts, axis=-1)

    def linear(self, x: Name, matrix: Packed, bias: Tensor | None) -> Name:
        y = self._byte_product(x, matrix) if isinstance(matrix, Int8) else self._product(x, matrix)
        return y if bias is None else y + self._tensor(bias)

    def _byte_product(self, x: Name, matrix: Int8) -> Name:
        if (key := (x, tensor_digest(matrix.column_scales))) not in self.quantised:
            self.quantised[key] = self._call(functions.QuantiseBytes, x, self._column_scales(matrix))
        return self._call(functions.ByteLinear, *self.quantised[key], self._bytes(matrix), matrix.scales)

    def _product(self, x: Name, matrix: Packed) -> Name:
        _check_rule(matrix)
        if (key := x if matrix.order is None else (x, "order", tensor_digest(matrix.order))) not in self.quantised:
            self.quantised[key] = self._call(functions.Quantise, self._in_order(x, matrix))
        (x, token_scale), runs = self.quantised[key], self._runs(matrix)
        sums, offsets = None, self._plane(matrix, "offsets", 2, slice(None))
        for i, planes in enumerate(runs):
            part = (
                x if len(runs) == 1 else self.graph.Slice(x, [i * PRODUCT_COLUMNS], [(i + 1) * PRODUCT_COLUMNS], [-1])
            )
            product = self._call(functions.Product, part, *planes)
            sums = product if sums is None else sums + product
        return self._call(functions.Rescale, sums, offsets, matrix.scales, token_scale)

    def indexed(self, x: Name, routes: Name, matrix: Packed, bias: Tensor | None, experts: int) -> Name:
        def stack(name: str, plane: Callable[[], np.ndarray], dtype: Any, *columns: int) -> Name:
            shape = [experts, *columns, matrix.rows // experts]
            return self._lazy(matrix, name, lambda: _by_expert(plane(), experts), dtype, shape)

        if isinstance(matrix, Int8):
            weights = stack("bytes", lambda: _bytes(matrix).numpy(), onnx_ir.DataType.UINT8, padded(matrix.columns))
            y = self._call(functions.ByteIndexed, x, routes, weights, matrix.scales, self._column_scales(matrix))
        else:
            _check_rule(matrix)
            if matrix.columns > PRODUCT_COLUMNS or matrix.order is not None:
                raise BadInput(
                    f"an export takes experts of at most {PRODUCT_COLUMNS} columns, which are in their order"
                )
            high = stack("high", lambda: self._planes(matrix)[0], onnx_ir.DataType.UINT8, matrix.columns)
            low = stack("low", lambda: self._planes(matrix)[1], onnx_ir.DataType.UINT8, matrix.columns)
            offsets = stack("offsets", lambda: self._planes(matrix)[2], onnx_ir.DataType.DOUBLE)
            y = self._call(functions.Indexed, x, routes, high, low, offsets, matrix.scales)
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


def empty_export(layers: int, kv_heads: int, head_dim: int, vocabulary: int) -> ModelProto:
    """An export's inputs, outputs and versions."""

    def described(name: str, dtype: int, *shape: str | int) -> Any:
        return helper.make_tensor_value_info(name, dtype, ["batch_size", *shape])

    def caches(prefix: str, length: str) -> list[Any]:
        names = (f"{prefix}.{i}.{kind}" for i in range(layers) for kind in ("key", "value"))
        return [described(name, TensorProto.FLOAT, kv_heads, length, head_dim) for name in names]

    inputs = [
        described("input_ids", TensorProto.INT64, "sequence_length"),
        described("attention_mask", TensorProto.INT64, "total_sequence_length"),
        described("position_ids", TensorProto.INT64, "sequence_length"),
        *caches("past_key_values", "past_sequence_length"),
    ]
    logits = described("logits", TensorProto.FLOAT, "sequence_length", vocabulary)
    graph = helper.make_graph([], "samebits", inputs, [logits, *caches("present", "total_sequence_length")])
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=IR_VERSION, producer_name="samebits")


def build_onnx(model: SamebitsForCausalLM) -> tuple[ModelProto, Initializers]:
    """The graph, whose initializers are only names, and their values."""
    emitter: Any = Emitter(named_tensors(model), cached=True)
    kv_heads, head_dim = model.model.architecture.kv_heads, model.model.architecture.head_dim
    ids, positions, mask = (Name(emitter.graph, name) for name in ("input_ids", "position_ids", "attention_mask"))
    # ONNX has no assertion, but this Reshape fails on a longer mask.
    if (limit := context_limit(model.config)) < arithmetic.MAX_KEYS or old_window(model.config):
        limit, cause = (x, "the sliding window") if (x := old_window(model.config)) else (limit, "as converted")
        within = emitter.graph.Slice(mask, [0], [limit], [1])
        mask = emitter.graph.Reshape(within, emitter.graph.Shape(mask), name=f"at most {limit} tokens, {cause}")
    with use_backend(emitter):
        logits = model.model.logits(model.lm_head, model.model(ids, Batch(positions, mask)))
    emitter.graph.Identity(logits, outputs=["logits"])

    exported = empty_export(len(model.model.layers), kv_heads, head_dim, model.config.vocab_size)
    exported.graph.node.extend(emitter.graph.nodes)
    exported.graph.initializer.extend(TensorProto(name=name) for name in emitter.initializers)
    exported.functions.extend(emitter.functions.values())
    return exported, emitter.initializers
