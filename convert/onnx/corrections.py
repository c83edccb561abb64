"""The operators whose results were wrong in an earlier release, so that its receipts can say why they differ."""

from .importing import OnnxModule
from .nodes import Node

# By the last release that was wrong.
CORRECTED = {
    (0, 1, 0): {
        "Attention": "a mask whose last axis is 1 was padded instead of broadcast",
        "Loop": "a loop with no turns gave results of the wrong type and shape",
        "Pow": "an integer's power was rounded to float32",
        "QuantizeLinear": "a quotient of 16-bit floats was not rounded to their type",
    }
}


def corrected_since(module: OnnxModule, release: str) -> dict[str, str]:
    """The first output of each top-level node that is or contains such an operator, with what `release` got wrong."""
    numbers = tuple(int(part) for part in release.split(".")[:3] if part.isdecimal())
    reasons = {op: why for last, table in CORRECTED.items() if () < numbers <= last for op, why in table.items()}
    found = {}
    for node in module.graph:
        inside = (part.op_type for part in node.modules() if isinstance(part, Node))
        if op := next((op for op in inside if op in reasons), None):
            found[node.outputs[0]] = f"in {op}, {reasons[op]}"
    return found
