"""Finds the operations of `samebits export` in a graph, and hands them back to our kernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from onnx import ModelProto, NodeProto, numpy_helper
from torch import Tensor

from ....sparse_ops import BadInput, DenseLinear, formats
from ....sparse_ops.arithmetic import Scoring
from ....sparse_ops.backends import ops
from ....sparse_ops.batch import Batch
from ....sparse_ops.formats.packed import Packed, row_chunks
from ....sparse_ops.model.matrix import Matrix
from ....sparse_ops.model.modules import Embedding
from ..export.bodies import foreign_function
from ..export.emitter import DOMAIN
from ..tensors import read_tensor
from .nodes import Node
from .reader import Reader

SPARSE_BELOW = 0.75  # of entries that are not zero; the bits are the same either way


def _operation(name: str, tensors: int | None, *inputs: Tensor) -> Tensor:
    given = inputs[:tensors]
    return getattr(ops(inputs[0]), name)(*given, *map(int, inputs[len(given) :]))


def _on_backend(name: str, tensors: int | None = None) -> Callable[..., Tensor]:
    """Any inputs after so many `tensors` are numbers."""
    return partial(_operation, name, tensors)


def _heads(x: Tensor, head_dim: Tensor) -> Tensor:
    return x.unflatten(2, (-1, int(head_dim))).transpose(1, 2)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    window: Tensor | None = None,
    sinks: Tensor | None = None,
    cap: Tensor | None = None,
) -> Tensor:
    sinks = None if sinks is None or sinks.isneginf().all() else sinks
    if mask.shape != (len(k), k.shape[2]):
        raise BadInput(f"attention_mask is {list(mask.shape)}, but must be [{len(k)}, {k.shape[2]}]")
    head_dim, (q, k, v) = q.shape[3], (x.transpose(1, 2).flatten(2) for x in (q, k, v))
    return ops(q).attend(
        q, k, v, Batch(None, mask), 0, head_dim, Scoring(None if window is None else int(window), cap, sinks)
    )


def _indexed_bias(y: Tensor, routes: Tensor, bias: Tensor) -> Tensor:
    numbers = routes.chunk(2, -1)[0].long()
    return y + bias.view(-1, y.shape[-1] // numbers.shape[-1])[numbers].flatten(-2)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "RMSNorm": _on_backend("rms_norm"),
    "HeadNorm": _on_backend("head_norm"),
    "Residual": _on_backend("add"),
    "Gate": _on_backend("gate"),
    "Rotary": _on_backend("rotary"),
    "Rotate": _on_backend("rotate"),
    "Heads": _heads,
    "Attend": _attend,
    "WindowAttend": _attend,
    "CappedAttend": _attend,
    "CurvedGate": _on_backend("gate"),
    "Scale": _on_backend("scale"),
    "Cap": _on_backend("cap"),
    "RotatePart": _on_backend("rotate", 2),
    "Route": _on_backend("route", 1),
    "Mix": _on_backend("mix"),
    "IndexedBias": _indexed_bias,
}
PARTS = ("Digits", "QuantiseBytes", "Quantise", "Product")  # of a linear layer. The last two are 0.1.0's.


def is_our_export(model: ModelProto) -> bool:
    if not any(function.domain == DOMAIN for function in model.functions):
        return False
    if fault := foreign_function(model):
        raise BadInput(fault)
    return True


def _packed(integers: Tensor, scales: Tensor, may_be_sparse: bool) -> Packed:
    dense = {"values": integers, "scales": scales}
    is_sparse = may_be_sparse and integers.count_nonzero() <= SPARSE_BELOW * integers.numel()
    return formats.checked(integers.shape[1], formats.Sparse16.without_zeros(dense) if is_sparse else dense)


def _rows(plane: Tensor) -> Tensor:
    """From [columns, rows], or [experts, columns, rows]."""
    return plane.mT.flatten(0, -2)


class _Rebuilder:
    def __init__(self, model: ModelProto, reader: Reader) -> None:
        self.reader, self.stored = reader, {x.name: x for x in model.graph.initializer}
        self.makers = {name: node for node in model.graph.node for name in node.output}
        self.matrices: dict[tuple[str, ...], tuple[Matrix, int]] = {}

    def _maker(self, name: str, *kinds: str) -> NodeProto:
        node = self.makers.get(name)
        if node is None or node.op_type not in kinds or (node.domain == DOMAIN) != (node.op_type in PARTS):
            raise BadInput(f"'{name}' does not come from a {' or '.join(kinds)}")
        return node

    def _tensor(self, name: str, made: dict[str, Tensor] | None = None) -> Tensor:
        """An initializer, or what the graph works out from initializers alone."""
        made = {} if made is None else made
        if name in self.stored:
            return read_tensor(self.stored[name], self.reader.path)
        if name not in made:
            if name not in self.makers or (node := self.reader.node(self.makers[name])) is None:
                raise BadInput(f"'{name}' is not a constant")
            results = node(*(self._tensor(x, made) for x in node.inputs), scope={}, device=torch.device("cpu"))
            made |= zip(node.outputs, results if len(node.outputs) > 1 else [results], strict=True)
        return made.pop(name)

    def _matrix(self, planes: Sequence[str], scales: str, may_be_sparse: bool) -> tuple[Matrix, int]:
        """With its experts. A tied head finds the embedding's. 0.1.0's planes are unsigned, and in runs of columns."""
        if (key := (*planes, scales)) not in self.matrices:
            made: dict[str, Tensor] = {}
            high, low = (torch.cat([self._tensor(name, made) for name in planes[side::2]]) for side in range(2))
            if (high.dtype, high.shape) != (low.dtype, low.shape) or high.itemsize != 1:
                raise BadInput("its weights are not two planes of bytes")
            integers = _rows(high).short().mul_(256).add_(_rows(low)).add_(128 if high.is_signed() else -(2**15))
            matrix = Matrix(_packed(integers.contiguous(), self._tensor(scales), may_be_sparse))
            self.matrices[key] = matrix, math.prod(high.shape[:-2])
        return self.matrices[key]

    def linear(self, product: NodeProto) -> tuple[Any, list[str]]:
        if (digits := self._maker(product.input[0], "Digits")).output != product.input[:3]:
            raise BadInput("its product and its scale come from different vectors")
        return DenseLinear(self._matrix(product.input[3:5], product.input[5], True)[0]), digits.input[:1]

    def _products(self, name: str) -> list[NodeProto]:
        node = self._maker(name, "Product", "Add")
        return [node] if node.op_type == "Product" else [x for part in node.input for x in self._products(part)]

    def _check_columns(self, products: list[NodeProto], quantised: str) -> None:
        """Each product must take its own run of the vector's columns."""
        first = 0
        for product in products:
            source, width = product.input[0], len(self._tensor(product.input[1])) if len(products) > 1 else 0
            if len(products) > 1:
                source, *limits = self._maker(source, "Slice").input
                start, end, axis = (numpy_helper.to_array(self._maker(x, "Constant").attribute[0].t) for x in limits)
                if (start, axis) != (first, -1) or (
                    end < first + width if product is products[-1] else end != first + width
                ):
                    raise BadInput("its products do not take the columns in turn")
            if source != quantised:
                raise BadInput("its products and its scale come from different vectors")
            first += width

    def first_linear(self, rescale: NodeProto) -> tuple[Any, list[str]]:
        sums, offsets, scales, token_scale = rescale.input
        quantise, products = self._maker(token_scale, "Quantise"), self._products(sums)
        self._check_columns(products, quantise.output[0])
        matrix, _ = self._matrix([name for product in products for name in product.input[1:]], scales, True)
        totals = [matrix.packed.integers(rows).sum(1) for rows in row_chunks(matrix.rows, matrix.columns)]
        if not torch.equal(torch.cat(totals).double() * 2**15, self._tensor(offsets)):
            raise BadInput(f"'{offsets}' does not match its weights")
        return DenseLinear(matrix), quantise.input[:1]

    def indexed(self, node: NodeProto) -> tuple[Any, list[str]]:
        *given, high, low, scales = node.input
        matrix, experts = self._matrix([high, low], scales, True)
        return DenseLinear(matrix, experts=experts), given

    def byte_indexed(self, node: NodeProto) -> tuple[Any, list[str]]:
        matrix, experts = self._byte_matrix(*node.input[2:])
        return DenseLinear(matrix, experts=experts), node.input[:2]

    def _byte_matrix(self, *names: str) -> tuple[Matrix, int]:
        if names not in self.matrices:
            weights, scales, column_scales = map(self._tensor, names)
            if weights.dtype != torch.int8 or not torch.equal(column_scales.bfloat16().float(), column_scales):
                raise BadInput("its weights are not bytes, or its column scales are not those of bfloat16")
            values = _rows(weights).contiguous()
            stored = {"values": values, "scales": scales, "column_scales": column_scales.bfloat16()}
            self.matrices[names] = Matrix(formats.checked(column_scales.numel(), stored)), math.prod(weights.shape[:-2])
        return self.matrices[names]

    def byte_linear(self, product: NodeProto) -> tuple[Any, list[str]]:
        if (quantise := self._maker(product.input[0], "QuantiseBytes")).output != product.input[:2]:
            raise BadInput("its product and its scale come from different vectors")
        return DenseLinear(self._byte_matrix(*product.input[2:], quantise.input[1])[0]), quantise.input[:1]

    def byte_embedding(self, embed: NodeProto) -> tuple[Any, list[str]]:
        return Embedding(self._byte_matrix(*embed.input[1:])[0]), embed.input[:1]

    def embedding(self, embed: NodeProto) -> tuple[Any, list[str]]:
        return Embedding(self._matrix(embed.input[1:3], embed.input[3], False)[0]), embed.input[:1]


LAYERS = {
    "Linear": _Rebuilder.linear,
    "Lookup": _Rebuilder.embedding,
    "Rescale": _Rebuilder.first_linear,
    "Embed": _Rebuilder.embedding,
    "ByteLinear": _Rebuilder.byte_linear,
    "ByteEmbed": _Rebuilder.byte_embedding,
    "Indexed": _Rebuilder.indexed,
    "ByteIndexed": _Rebuilder.byte_indexed,
}


def recognised_nodes(model: ModelProto, reader: Reader) -> list[Node]:
    """From the outputs backwards, so that the parts of each linear layer drop out."""
    rebuilder, needed, nodes = _Rebuilder(model, reader), {x.name for x in model.graph.output}, []
    for proto in model.graph.node:
        if proto.domain == DOMAIN and proto.op_type in ("Lookup", "Embed"):  # first, so that a tied matrix stays dense
            rebuilder.embedding(proto)
    for proto in reversed(model.graph.node):
        if needed.isdisjoint(proto.output):
            continue
        name, op = proto.name or proto.output[0], proto.op_type
        try:
            if proto.domain != DOMAIN:
                node = reader.node(proto)
            elif op in OPERATIONS:
                node = Node(name, op, OPERATIONS[op], proto.input, proto.output, {})
            elif op in LAYERS:
                module, inputs = LAYERS[op](rebuilder, proto)
                node = Node(name, op, module, inputs, proto.output, {})
            else:
                raise BadInput("it is used outside a linear layer")
        except (ValueError, RuntimeError) as error:
            raise BadInput(f"it is a samebits export that has been changed: {op} '{name}': {error}") from error
        if node is not None:
            nodes.append(node)
            needed.update(node.reads)
    return nodes[::-1]
