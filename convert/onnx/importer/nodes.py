"""A graph as torch modules, one for each node."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....sparse_ops import BadInput
from ..operators.table import Declared, signature

Values = dict[str, Any]  # by ONNX name; an absent optional input is named "", and is None
CIRCUMSTANCES = {"device", "training"}


class Node(nn.Module):
    """One operator, or one call of a local function. Its tensor attributes are buffers, and its subgraphs children."""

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
        if isinstance(self.function, Graph):
            results = self.function({}, device, *inputs)
        else:
            extra: dict[str, Any] = {key: partial(graph, scope, device) for key, graph in self.subgraphs.items()}
            extra |= {key: device if key == "device" else self.training for key in self.wants}
            results = self.function(*inputs, **self.attributes, **self._buffers, **extra)
        if len(self.outputs) == 1:
            return results[0] if isinstance(results, tuple) else results
        return tuple(results[: len(self.outputs)])

    def describe(self) -> list[Any]:
        """All that decides what it computes, apart from tensors."""
        graphs = {key: graph.describe() for key, graph in self.named_children() if isinstance(graph, Graph)}
        return [self.op_type, self.inputs, self.outputs, self.attributes, graphs]

    def extra_repr(self) -> str:
        return f"{self.op_type} '{self.name}'"


class Graph(nn.Module):
    """Runs its nodes in order, and lets go of each value after its last use."""

    def __init__(self, inputs: Sequence[str], nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        super().__init__()
        self.inputs, self.nodes, self.outputs = list(inputs), nn.ModuleList(nodes), list(outputs)
        self.declared: list[Declared] = []  # for a subgraph
        made = {"", *inputs}
        last_use: dict[str, int] = {}
        self.captured: dict[str, None] = {}  # what it reads from the graph around it
        for index, node in enumerate(nodes):
            self.captured |= dict.fromkeys(name for name in node.reads if name not in made)
            made.update(node.outputs)
            last_use |= dict.fromkeys([*node.reads, *node.outputs], index)
        self.captured |= dict.fromkeys(name for name in outputs if name not in made)
        self.finished: list[list[str]] = [[] for _ in nodes]
        for name in last_use.keys() - {"", *outputs}:
            self.finished[last_use[name]].append(name)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)  # type: ignore[arg-type]

    def forward(self, scope: Values, device: torch.device, *inputs: Any) -> tuple[Any, ...]:
        values = dict.fromkeys(["", *self.inputs]) | {name: scope[name] for name in self.captured}
        values.update(zip(self.inputs, inputs, strict=False))
        for node, finished in zip(self, self.finished, strict=True):
            try:
                results = node(*(values[name] for name in node.inputs), scope=values, device=device)
                values.update(zip(node.outputs, results if len(node.outputs) != 1 else [results], strict=True))
            except (torch.OutOfMemoryError, RecursionError):
                raise
            except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
                raise BadInput(f"{node.op_type} '{node.name}': {error}") from error
            values[""] = None
            for name in finished:
                del values[name]
        return tuple(values[name] for name in self.outputs)

    def describe(self) -> list[Any]:
        return [self.inputs, [node.describe() for node in self], self.outputs]
