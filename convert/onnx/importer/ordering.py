"""Puts nodes in an order in which they can run. ONNX asks for one, but common tools do not keep to it."""

import heapq
from collections.abc import Iterator, MutableSequence, Sequence
from graphlib import CycleError, TopologicalSorter

from onnx import GraphProto, ModelProto, NodeProto

from ....sparse_ops import BadInput


def _subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (x.g for x in node.attribute if x.HasField("g"))


def _given(graph: GraphProto) -> set[str]:
    return {x.name for x in graph.input} | {x.name for x in graph.initializer}


def _reads(node: NodeProto) -> set[str]:
    names = set(node.input)
    for graph in _subgraphs(node):
        inside = {x.name for x in graph.output}.union(*map(_reads, graph.node))
        names |= inside.difference(_given(graph), *(x.output for x in graph.node))
    return names


def _order(nodes: Sequence[NodeProto], known: set[str]) -> list[int]:
    """The earliest node that can run always comes next, so a sorted graph stays as it is, and keeps its hash."""
    makers = {name: i for i, node in reversed(list(enumerate(nodes))) for name in node.output if name not in known}
    sorter = TopologicalSorter({i: [makers[x] for x in _reads(node) if x in makers] for i, node in enumerate(nodes)})
    try:
        sorter.prepare()
    except CycleError as error:
        node = nodes[error.args[1][0]]
        raise BadInput(f"{node.op_type} '{node.name or node.output[0]}' depends on its own result") from error
    order: list[int] = []
    ready: list[int] = []
    while sorter.is_active():
        for i in sorter.get_ready():
            heapq.heappush(ready, i)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def _sort(nodes: MutableSequence[NodeProto], given: set[str]) -> None:
    known = {"", *given}
    if (order := _order(nodes, known)) != sorted(order):
        in_order = [nodes[i] for i in order]
        del nodes[:]
        nodes.extend(in_order)
    for node in nodes:
        for graph in _subgraphs(node):
            _sort(graph.node, known | _given(graph))
        known.update(node.output)


def sort_nodes(model: ModelProto) -> None:
    """In its graph, its subgraphs and its local functions."""
    _sort(model.graph.node, _given(model.graph))
    for function in model.functions:
        _sort(function.node, set(function.input))
