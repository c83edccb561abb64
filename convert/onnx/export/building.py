"""A whole model's graph, in each of the layouts that an export may have."""

from dataclasses import dataclass
from typing import Any, Self

from onnx import ModelProto, TensorProto, helper

from ....sparse_ops import arithmetic, use_backend
from ....sparse_ops.batch import Batch
from ...checkpoint.assemble import named_tensors
from ...checkpoint.layout import context_limit, old_window
from ...hf import SamebitsForCausalLM
from .emitter import IR_VERSION, OPSETS, Emitter
from .first_layout import FirstEmitter
from .weights import Initializers
from .writer import Name


@dataclass(frozen=True)
class Layout:
    packed: bool = True
    last_logits: bool = False
    is_first: bool = False  # as 0.1.0 wrote it

    @classmethod
    def of(cls, found: ModelProto) -> Self:
        """As far as a file shows it. To compare the file with that layout's graph settles the rest."""
        operations = {node.op_type for node in found.graph.node}
        lengths = [axis.dim_value for x in found.graph.output[:1] for axis in x.type.tensor_type.shape.dim[1:2]]
        return cls("Planes" in operations, lengths == [1], "Rescale" in operations)


def empty_export(layers: int, kv_heads: int, head_dim: int, vocabulary: int, last_logits: bool) -> ModelProto:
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
    logits = described("logits", TensorProto.FLOAT, 1 if last_logits else "sequence_length", vocabulary)
    graph = helper.make_graph([], "samebits", inputs, [logits, *caches("present", "total_sequence_length")])
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=IR_VERSION, producer_name="samebits")


def build_onnx(model: SamebitsForCausalLM, layout: Layout) -> tuple[ModelProto, Initializers]:
    """The graph, whose initializers are only names, and their values."""
    emitter: Any = (FirstEmitter if layout.is_first else Emitter)(named_tensors(model), True, layout.packed)
    kv_heads, head_dim = model.model.architecture.kv_heads, model.model.architecture.head_dim
    ids, positions, mask = (Name(emitter.graph, name) for name in ("input_ids", "position_ids", "attention_mask"))
    # ONNX has no assertion, but this Reshape fails on a longer mask.
    if (limit := context_limit(model.config)) < arithmetic.MAX_KEYS or old_window(model.config):
        limit, cause = (x, "the sliding window") if (x := old_window(model.config)) else (limit, "as converted")
        within = emitter.graph.Slice(mask, [0], [limit], [1])
        mask = emitter.graph.Reshape(within, emitter.graph.Shape(mask), name=f"at most {limit} tokens, {cause}")
    with use_backend(emitter):
        hidden = model.model(ids, Batch(positions, mask))
        if layout.last_logits:
            hidden = emitter.graph.Slice(hidden, [-1], [arithmetic.MAX_KEYS], [1])
        logits = model.model.logits(model.lm_head, hidden)
    emitter.graph.Identity(logits, outputs=["logits"])

    exported = empty_export(len(model.model.layers), kv_heads, head_dim, model.config.vocab_size, layout.last_logits)
    exported.graph.node.extend(emitter.graph.nodes)
    exported.graph.initializer.extend(TensorProto(name=name) for name in emitter.weights.initializers)
    exported.functions.extend(emitter.functions.values())
    return exported, emitter.weights.initializers
