"""A mixture of experts, as exported, copies out a whole weight matrix for each token. This does without the copies.

The bits are the same, because each result of a product depends on one row and one column alone.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ....sparse_ops.general import operations as exact
from ..operators import OPERATORS
from ..operators.table import wrapped
from .nodes import Node


def gathered_matmul(x: Tensor, table: Tensor, indices: Tensor, *, gather: str, side: int, swapped: int) -> Tensor:
    """The MatMul of x and `gather(table, indices)`, which is operand number `side`, and may be transposed."""
    expected = x.shape[:1] if gather == "Gather" else (*x.shape[:1], 1)
    if (x.ndim, table.ndim, indices.shape) != (3, 3, expected) or not x.numel():
        picked = OPERATORS[gather](table, indices)
        picked = picked.mT if swapped else picked
        return OPERATORS["MatMul"](*((x, picked) if side else (picked, x)))
    table = table.mT if swapped else table
    x, table = (x, table) if side else (x.mT, table.mT)
    chosen, order = wrapped(indices, len(table)).flatten().sort(stable=True)
    groups = exact.take(x, order).split(chosen.bincount(minlength=len(table)).tolist())
    parts = [
        OPERATORS["MatMul"](part, weight) for part, weight in zip(groups, table.unbind(), strict=True) if len(part)
    ]
    y = exact.take(torch.cat(parts), order.argsort())
    return y if side else y.mT


def _is_standard(node: Node, *kinds: str) -> bool:
    return node.op_type in kinds and node.function is OPERATORS[node.op_type]


def _chain(name: str, makers: Mapping[str, Node]) -> list[Node]:
    """The gather that a value comes from, and then any Transposes since that leave the first axis alone."""
    if (node := makers.get(name)) is None:
        return []
    if _is_standard(node, "Gather", "GatherND"):
        return [] if any(node.attributes.values()) else [node]
    if _is_standard(node, "Transpose") and node.attributes.get("perm") in ([0, 1, 2], [0, 2, 1]):
        return [*earlier, node] if (earlier := _chain(node.inputs[0], makers)) else []
    return []


def fused(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    uses = Counter([*outputs, *(name for node in nodes for name in node.reads)])
    makers = {name: node for node in nodes for name in node.outputs if uses[name] == 1}
    kept = {node: node for node in nodes}
    for node in nodes:
        for side in (1, 0) if _is_standard(node, "MatMul") else ():
            if chain := _chain(node.inputs[side], makers):
                gather, *turns = (kept.pop(link) for link in chain)
                swapped = sum(turn.attributes["perm"] == [0, 2, 1] for turn in turns) % 2
                inputs = [node.inputs[1 - side], *gather.inputs]
                attributes = {"gather": gather.op_type, "side": side, "swapped": swapped}
                kept[node] = Node(node.name, "MatMul", gathered_matmul, inputs, node.outputs, attributes)
                break
    return list(kept.values())
