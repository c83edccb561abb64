"""A mixture of experts, as exported, copies out a whole weight matrix for each token. This does without the copies.

The bits are the same, because each result of a product depends on one row and one column alone.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ...sparse_ops.general import operations as exact
from .nodes import Node
from .operators import OPERATORS
from .operators.table import wrapped


def gathered_matmul(x: Tensor, table: Tensor, indices: Tensor, *, gather: str, side: int) -> Tensor:
    """The MatMul of x and `gather(table, indices)`, which is operand number `side`."""
    expected = x.shape[:1] if gather == "Gather" else (*x.shape[:1], 1)
    if (x.ndim, table.ndim, indices.shape) != (3, 3, expected) or not x.numel():
        picked = OPERATORS[gather](table, indices)
        return OPERATORS["MatMul"](*((x, picked) if side else (picked, x)))
    x, table = (x, table) if side else (x.mT, table.mT)
    chosen, order = wrapped(indices, len(table)).flatten().sort(stable=True)
    groups = exact.take(x, order).split(chosen.bincount(minlength=len(table)).tolist())
    parts = [
        OPERATORS["MatMul"](part, weight) for part, weight in zip(groups, table.unbind(), strict=True) if len(part)
    ]
    y = exact.take(torch.cat(parts), order.argsort())
    return y if side else y.mT


def fused(nodes: Sequence[Node], outputs: Sequence[str]) -> list[Node]:
    def is_standard(node: Node, *kinds: str) -> bool:
        return node.op_type in kinds and node.function is OPERATORS[node.op_type] and not any(node.attributes.values())

    uses = Counter([*outputs, *(name for node in nodes for name in node.reads)])
    gathers = {x.outputs[0]: x for x in nodes if is_standard(x, "Gather", "GatherND") and uses[x.outputs[0]] == 1}
    kept = {node: node for node in nodes}
    for node in nodes:
        if is_standard(node, "MatMul") and (sides := [i for i, name in enumerate(node.inputs) if name in gathers]):
            gather = kept.pop(gathers[node.inputs[side := sides[-1]]])
            inputs, attributes = [node.inputs[1 - side], *gather.inputs], {"gather": gather.op_type, "side": side}
            kept[node] = Node(node.name, "MatMul", gathered_matmul, inputs, node.outputs, attributes)
    return list(kept.values())
