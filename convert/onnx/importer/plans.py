"""A graph as the CPU runs it when no hook watches and no gradient is needed: the same bytes, with less work.

Constants are worked out once, repeated nodes run once, and chains of elementwise nodes become one pass over memory.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....sparse_ops.general import deferred
from ....sparse_ops.model.watched import Snapshot
from ...digest import tensor_digest
from ..operators import ELEMENTWISE, END_ELEMENTWISE
from .nodes import FAULTS, Graph, Node, Values, last_uses

FOLDED = 2**12  # elements; a larger constant is made at each call, so as not to hold its memory
CPU = torch.device("cpu")


class Step(NamedTuple):
    node: Node
    inputs: list[str]
    outputs: list[str]
    call: Callable[..., Any] | None  # None where the node must do it itself
    defers: bool
    stays_deferred: bool
    finished: list[str]


def _is_pure(node: Node) -> bool:
    """Its results depend on its inputs and attributes alone."""
    return not (node.wants or node._modules)


def _chain_members(steps: Sequence[tuple[Node, list[str]]], outputs: Sequence[str]) -> set[Node]:
    """The nodes whose result only one chain reads. Any other would be worked out again for each."""
    readers: dict[str, set[Node | None]] = defaultdict(set, {name: {None} for name in outputs})
    members = set()
    for node, inputs in reversed(steps):
        chain, *others = set().union(*(readers[name] for name in node.outputs)) or {None}
        if chain is not None and not others and len(node.outputs) == 1:
            members.add(node)
        joins = _is_pure(node) and node.op_type in ELEMENTWISE
        for name in (*inputs, *node.reads[len(inputs) :]):
            readers[name].add((chain if node in members else node) if joins else None)
    return members


class Plan:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.constants = graph, dict[str, Any]({"": None})
        nodes = [x for x in graph.modules() if isinstance(x, Node)]
        modules = nn.modules.module
        self._hooks = [hooks for x in (graph, *graph) for hooks in (x._forward_hooks, x._forward_pre_hooks)]
        self._hooks += [modules._global_forward_hooks, modules._global_forward_pre_hooks]
        inner = {name for node in nodes for subgraph in node.subgraphs.values() for name in subgraph.captured}
        kept = self._simplified({*inner, *graph.outputs})
        members = _chain_members(kept, graph.outputs)
        mentions = [[*inputs, *node.reads[len(inputs) :], *node.outputs] for node, inputs in kept]
        self.steps = [
            Step(
                node,
                inputs,
                node.outputs,
                partial(node.function, **node.attributes, **node._buffers)
                if _is_pure(node) and not node.widens
                else None,
                _is_pure(node) and node.op_type in ELEMENTWISE | END_ELEMENTWISE,
                node in members,
                finished,
            )
            for (node, inputs), finished in zip(kept, last_uses(mentions, graph.outputs), strict=True)
        ]
        self.constants = {
            name: self.constants[name] for name in {"", *graph.outputs}.union(*mentions) & {*self.constants}
        }
        self.snapshot = Snapshot([self.constants, graph.nodes._modules, *(x._buffers for x in nodes if x._buffers)])

    def _simplified(self, pinned: set[str]) -> list[tuple[Node, list[str]]]:
        """The nodes that are left to run, each with its inputs. `pinned` names must stay."""
        same: dict[str, str] = {}
        first: dict[Any, list[str]] = {}
        kept = []
        for node in self.graph:
            inputs = [same.get(name, name) for name in node.inputs]
            key: Any = None
            if _is_pure(node) and (folded := self._folded(node, inputs)) is not None:
                self.constants[node.outputs[0]], key = folded, tensor_digest(folded)
            elif _is_pure(node) and not node._buffers:
                key = node.function, *inputs, repr(node.attributes), *map(bool, node.outputs)
            earlier = inputs if node.op_type == "Identity" and _is_pure(node) else first.get(key)
            if earlier and pinned.isdisjoint(node.outputs):
                same.update(zip(node.outputs, earlier, strict=True))
                continue
            if key is not None:
                first.setdefault(key, node.outputs)
            if node.outputs[0] not in self.constants or not node.outputs[0]:
                kept.append((node, inputs))
        return kept

    def _folded(self, node: Node, inputs: list[str]) -> Tensor | None:
        if len(node.outputs) != 1 or not all(name in self.constants for name in inputs):
            return None
        try:
            y = node.forward(*(self.constants[name] for name in inputs), scope={}, device=CPU)
        except FAULTS:  # it fails again in its turn
            return None
        return y if isinstance(y, Tensor) and y.numel() <= FOLDED else None

    @property
    def is_watched(self) -> bool:
        return any(self._hooks)

    def __call__(self, values: Values) -> list[Any]:
        """`values` has the inputs and the initializers."""
        values |= self.constants
        allow, computed = deferred.allowed.set, deferred.computed
        try:
            for node, inputs, outputs, call, defers, stays_deferred, finished in self.steps:
                allow(defers)
                given = [values[name] for name in inputs]
                y = call(*given) if call else node.forward(*given, scope=values, device=CPU)
                if len(outputs) == 1:
                    y = y[0] if type(y) is tuple else y
                    values[outputs[0]] = computed(y) if defers and not stays_deferred else y
                else:
                    values.update(zip(outputs, map(computed, y[: len(outputs)]), strict=True))
                    values[""] = None
                for name in finished:
                    del values[name]
        except FAULTS as error:
            raise node.blamed(error) from error
        finally:
            allow(False)
        return [values[name] for name in self.graph.outputs]
