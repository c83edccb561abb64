"""Compares what an export takes and gives, and all else in it but its nodes, values and function bodies."""

from collections import Counter

from onnx import ModelProto

from ....sparse_ops import arithmetic
from .building import Layout, empty_export
from .emitter import DOMAIN

CONTENTS = ("graph", "functions", "node", "initializer")
LABELS = ("name", "doc_string", "metadata_props", "producer_name", "producer_version", "domain", "model_version")
ROW_SCALES = {"Rescale": slice(2, 3), "Linear": slice(5, 6), "ByteLinear": slice(3, 4)}  # among a node's inputs


def _opsets(model: ModelProto) -> list[tuple[str, int]]:
    """Any version of our domain up to today's counts as the first."""
    versions = ((x.domain, x.version) for x in model.opset_import)
    return sorted((name, 1 if name == DOMAIN and 1 <= x <= arithmetic.VERSION else x) for name, x in versions)


def interface_difference(found: ModelProto, expected: ModelProto) -> str | None:
    """Goes through the fields that ONNX defines, so that none is forgotten. Labels change no result, and may differ."""
    if _opsets(found) != _opsets(expected):
        return "its opsets differ"
    for theirs, ours in ((found, expected), (found.graph, expected.graph)):
        for field in ours.DESCRIPTOR.fields_by_name:
            if field not in (*CONTENTS, *LABELS, "opset_import") and getattr(theirs, field) != getattr(ours, field):
                return f"its '{field}' field differs"
    read = {name for node in found.graph.node for name in node.input}
    for name, count in Counter(tensor.name for tensor in found.graph.initializer).items():
        if count > 1 or name not in read:
            return f"its tensor {name} is {'there twice' if count > 1 else 'not used'}"
    return next((f"its function {x.name} is not ours" for x in found.functions if x.domain != DOMAIN), None)


def changed_interface(found: ModelProto) -> str | None:
    """The same with no checkpoint at hand. The sizes come from the file's first cache and from its last layer."""
    graph = found.graph
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    scales = [name for node in graph.node for name in node.input[ROW_SCALES.get(node.op_type, slice(0))]]
    widths = [size for name in scales for size in shapes.get(name, ())]
    cache = [axis.dim_value for x in graph.input[3:4] for axis in x.type.tensor_type.shape.dim]
    if len(cache) != 4 or not widths:
        return "it lacks its cache or its head"
    attends = [node for node in graph.node if node.op_type.endswith("Attend")]
    made = {name: (node.op_type, *node.input[:1]) for node in graph.node for name in node.output}
    for layer, attend in enumerate(attends):
        for read, name in zip(attend.input[1:], (f"{layer}.key", f"{layer}.value"), strict=False):
            if (read, made.get(read)) != (f"present.{name}", ("Concat", f"past_key_values.{name}")):
                return f"present.{name} is not what its attention reads"
    expected = empty_export(len(attends), cache[1], cache[3], widths[-1], Layout.of(found).last_logits)
    return interface_difference(found, expected)
