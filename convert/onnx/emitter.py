"""The back end that answers each operation with a node, and so builds a model's ONNX graph."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import FunctionProto, ModelProto, TensorProto, helper
from torch import Tensor

from ...sparse_ops import arithmetic, use_backend
from ...sparse_ops.packed import Packed, row_chunks
from ..assemble import named_tensors
from ..config import context_limit, head_shape
from ..hf import SamebitsForCausalLM
from . import functions
from .graph import Graph, Name

DOMAIN, IR_VERSION = "samebits", 9
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, arithmetic.VERSION)]
PRODUCT_COLUMNS = 2**15  # 255 · 255 · 2^15 fits int32

Store = Callable[[str, np.ndarray], TensorProto]  # takes each initializer as it is made, so that none is kept


def define(function: Callable[..., Any]) -> FunctionProto:
    body, inputs = Graph(), list(inspect.signature(function).parameters)[1:]
    results = function(body, *(Name(body, name) for name in inputs))
    outputs = [result.text for result in (results if isinstance(results, tuple) else [results])]
    return helper.make_function(DOMAIN, function.__name__, inputs, outputs, body.nodes, OPSETS[:1])


def _planes(matrix: Packed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The high and low bytes [columns, rows] of `integers + 2^15`, and 2^15 times each row's sum."""
    high, low = (np.empty((matrix.columns, matrix.rows), np.uint8) for _ in range(2))
    offsets = np.empty(matrix.rows, np.float64)
    for rows in row_chunks(matrix.rows, matrix.columns):
        integers = matrix.integers(rows).cpu().T.contiguous().numpy()
        high[:, rows], low[:, rows] = (integers >> 8) + 128, integers & 255
        offsets[rows] = integers.sum(0, dtype=np.int64) * 2**15
    return high, low, offsets


class Emitter:
    def __init__(self, tensors: dict[str, Tensor], store: Store) -> None:
        self.graph, self.store = Graph(), store
        self.names = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        self.initializers: dict[str, TensorProto] = {}
        self.functions: dict[str, FunctionProto] = {}
        self.quantised: dict[Name, list[Name]] = {}

    def _call(self, function: Callable[..., Any], *inputs: Any) -> Any:
        name = function.__name__
        if name not in self.functions:
            self.functions[name] = define(function)
        inputs = tuple(self._tensor(x) if isinstance(x, Tensor) else x for x in inputs)
        return self.graph.node(name, *inputs, outputs=len(self.functions[name].output), domain=DOMAIN)

    def _initializer(self, name: str, array: np.ndarray) -> Name:
        if name not in self.initializers:
            self.initializers[name] = self.store(name, array)
        return Name(self.graph, name)

    def _tensor(self, tensor: Tensor) -> Name:
        return self._initializer(self.names[tensor.data_ptr()], tensor.detach().cpu().numpy())

    def _matrix(self, matrix: Packed, offsets: bool) -> tuple[list[tuple[Name, Name]], Name | None]:
        """The two planes of each run of columns, and the offsets if they are wanted."""
        prefix = self.names[matrix.scales.data_ptr()].removesuffix("scales")
        high, low, sums = _planes(matrix)
        runs = []
        for i, first in enumerate(range(0, matrix.columns, PRODUCT_COLUMNS)):
            run = slice(first, first + PRODUCT_COLUMNS)
            runs.append(
                (self._initializer(f"{prefix}high.{i}", high[run]), self._initializer(f"{prefix}low.{i}", low[run]))
            )
        return runs, self._initializer(f"{prefix}offsets", sums) if offsets else None

    def embed(self, ids: Name, matrix: Packed) -> Name:
        parts = [self._call(functions.Embed, ids, *planes, matrix.scales) for planes in self._matrix(matrix, False)[0]]
        return parts[0] if len(parts) == 1 else self.graph.Concat(*parts, axis=-1)

    def linear(self, x: Name, matrix: Packed, bias: Tensor | None) -> Name:
        if x not in self.quantised:
            self.quantised[x] = self._call(functions.Quantise, x)
        (x, token_scale), (runs, offsets) = self.quantised[x], self._matrix(matrix, True)
        sums = None
        for i, planes in enumerate(runs):
            part = (
                x if len(runs) == 1 else self.graph.Slice(x, [i * PRODUCT_COLUMNS], [(i + 1) * PRODUCT_COLUMNS], [-1])
            )
            product = self._call(functions.Product, part, *planes)
            sums = product if sums is None else sums + product
        y = self._call(functions.Rescale, sums, offsets, matrix.scales, token_scale)
        return y if bias is None else y + self._tensor(bias)

    def rms_norm(self, x: Name, weight: Tensor, eps: Tensor) -> Name:
        return self._call(functions.RMSNorm, x, weight, eps)

    def head_norm(self, x: Name, weight: Tensor, eps: Tensor) -> Name:
        return self._call(functions.HeadNorm, x, weight, eps)

    def rotary(self, positions: Name, frequencies: Tensor, amplitude: Tensor) -> Name:
        return self._call(functions.Rotary, positions, frequencies, amplitude)

    def rotate(self, x: Name, waves: Name) -> Name:
        return self._call(functions.Rotate, x, waves)

    def gate(self, x: Name, up: Name) -> Name:
        return self._call(functions.Gate, x, up)

    def add(self, a: Name, b: Name) -> Name:
        return self._call(functions.Residual, a, b)

    def attend(self, q: Name, k: Name, v: Name, mask: Name, head_dim: int, layer: int | None = None) -> Name:
        q, k, v = (self._call(functions.Heads, x, [head_dim]) for x in (q, k, v))
        if layer is not None:
            k, v = (
                self.graph.Concat(Name(self.graph, f"past_key_values.{name}"), x, axis=2, outputs=[f"present.{name}"])
                for name, x in ((f"{layer}.key", k), (f"{layer}.value", v))
            )
        return self._call(functions.Attend, q, k, v, mask)


@dataclass(frozen=True)
class GraphCache:
    """The graph's `past_key_values` inputs and `present` outputs."""

    emitter: Emitter
    head_dim: int

    def attend(self, layer: int, q: Name, k: Name, v: Name, mask: Name) -> Name:
        return self.emitter.attend(q, k, v, mask, self.head_dim, layer)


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


def build_onnx(model: SamebitsForCausalLM, store: Store) -> ModelProto:
    emitter: Any = Emitter(named_tensors(model), store)
    head_dim, kv_heads = head_shape(model.config)
    ids, positions, mask = (Name(emitter.graph, name) for name in ("input_ids", "position_ids", "attention_mask"))
    if limit := context_limit(model.config):  # ONNX has no assertion, but this Reshape fails on a longer mask
        within = emitter.graph.Slice(mask, [0], [limit], [1])
        mask = emitter.graph.Reshape(
            within, emitter.graph.Shape(mask), name=f"at most {limit} tokens, the sliding window"
        )
    with use_backend(emitter):
        logits = model.lm_head(model.model(ids, positions, mask, GraphCache(emitter, head_dim)))
    emitter.graph.Identity(logits, outputs=["logits"])

    exported = empty_export(len(model.model.layers), kv_heads, head_dim, model.config.vocab_size)
    exported.graph.node.extend(emitter.graph.nodes)
    exported.graph.initializer.extend(emitter.initializers.values())
    exported.functions.extend(emitter.functions.values())
    return exported
