"""A graph as torch modules, one for each node."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....sparse_ops import BadInput
from ..operators.table import OPERATORS, Declared, signature

Values = dict[str, Any]  # by ONNX name; an absent optional input is named "", and is None
CIRCUMSTANCES = {"device", "training"}
FAULTS = (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError)  # of inputs that do not suit a node
NARROW = (torch.float16, torch.bfloat16)


class Node(nn.Module):
    """One operator, or one call of a local function. Its tensor attributes are buffers, and its subgraphs children."""

    widens = False  # 16-bit inputs to float32, which its results then stay

    def __init__(
        self,
        name: str,
        op_type: str,
        function: Callable[..., Any],
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.name, self.op_type, self.function = name, op_type, function
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.attributes = {key: x for key, x in attributes.items() if not isinstance(x, Tensor | Graph)}
        self.subgraphs = {key: x for key, x in attributes.items() if isinstance(x, Graph)}
        for key in attributes.keys() - self.attributes.keys():
            (self.add_module if key in self.subgraphs else self.register_buffer)(key, attributes[key])
        self.wants = () if isinstance(function, nn.Module) else signature(function).parameters.keys() & CIRCUMSTANCES

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *(name for graph in self.subgraphs.values() for name in graph.captured)]

    def forward(self, *inputs: Any, scope: Values, device: torch.device) -> Any:
        if self.widens:
            inputs = tuple(x.float() if getattr(x, "dtype", None) in NARROW else x for x in inputs)
        if isinstance(self.function, Graph):
            results = self.function({}, device, *inputs)
        else:
            extra: dict[str, Any] = {key: partial(graph, scope, device) for key, graph in self.subgraphs.items()}
            extra |= {key: device if key == "device" else self.training for key in self.wants}
            results = self.function(*inputs, **self.attributes, **self._buffers, **extra)
        if len(self.outputs) == 1:
            return results[0] if isinstance(results, tuple) else results
        return tuple(results[: len(self.outputs)])

    def blamed(self, error: Exception) -> Exception:
        if isinstance(error, torch.OutOfMemoryError | RecursionError):
            return error
        return BadInput(f"{self.op_type} '{self.name}': {error}")

    def __getstate__(self) -> dict[str, Any]:
        """Most operators have no name by which pickle could find them."""
        is_listed = self.function is OPERATORS.get(self.op_type)
        return super().__getstate__() | ({"function": None} if is_listed else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.function = OPERATORS[self.op_type] if self.function is None else self.function

    def describe(self) -> list[Any]:
        """All that decides what it computes, apart from tensors."""
        graphs = {key: graph.describe() for key, graph in self.named_children() if isinstance(graph, Graph)}
        return [self.op_type, self.inputs, self.outputs, self.attributes, graphs]

    def extra_repr(self) -> str:
        return f"{self.op_type} '{self.name}'"


def last_uses(mentions: Sequence[Sequence[str]], kept: Sequence[str]) -> list[list[str]]:
    """Of the names that each step mentions, those that no later one does."""
    finished: list[list[str]] = [[] for _ in mentions]
    last = {name: index for index, names in enumerate(mentions) for name in names}
    for name in last.keys() - {"", *kept}:
        finished[last[name]].append(name)
    return finished


class Graph(nn.Module):
    """Runs its nodes in order, and lets go of each value after its last use."""

    def __init__(self, inputs: Sequence[str], nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        super().__init__()
        self.inputs, self.nodes, self.outputs = list(inputs), nn.ModuleList(nodes), list(outputs)
        self.declared: list[Declared] = []  # for a subgraph
        made = {"", *inputs}
        self.captured: dict[str, None] = {}  # what it reads from the graph around it
        for node in nodes:
            self.captured |= dict.fromkeys(name for name in node.reads if name not in made)
            made.update(node.outputs)
        self.captured |= dict.fromkeys(name for name in outputs if name not in made)
        self.finished = last_uses([[*node.reads, *node.outputs] for node in nodes], outputs)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)  # type: ignore[arg-type]

    def forward(self, scope: Values, device: torch.device, *inputs: Any) -> tuple[Any, ...]:
        values = dict.fromkeys(["", *self.inputs]) | {name: scope[name] for name in self.captured}
        values.update(zip(self.inputs, inputs, strict=False))
        for node, finished in zip(self, self.finished, strict=True):
            try:
                results = node(*(values[name] for name in node.inputs), scope=values, device=device)
                values.update(zip(node.outputs, results if len(node.outputs) != 1 else [results], strict=True))
            except FAULTS as error:
                raise node.blamed(error) from error
            values[""] = None
            for name in finished:
                del values[name]
        return tuple(values[name] for name in self.outputs)

    def describe(self) -> list[Any]:
        return [self.inputs, [node.describe() for node in self], self.outputs]
