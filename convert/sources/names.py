"""The names of another tool's tensors: what they are called in transformers, and which have no place."""

import re
from collections.abc import Collection, Mapping
from typing import TypeVar

from ...sparse_ops import BadInput

T = TypeVar("T")

ANCHOR = "layers.0.post_attention_layernorm.weight"  # every model has it
TRAINING_STATE = re.compile(
    r"optim|sched|scaler|rng|random|generator|seed|(torch|cuda)_state|step|epoch|iter|loss|metric|args|param", re.I
)
FIELDS = ("a_row_offsets", "a_col_vals", "b_row_offsets", "b_col_vals")  # of the published kernel's layers
# Tables that follow from the config, and the published kernel's scratch space.
DERIVED = re.compile(r"(^|\.)(rotary_emb\.(\w*inv_freq|(cos|sin)_cached)|workspace)$")
VISION = re.compile(r"(model\.)?(vision_tower|vision_model|multi_modal_projector)\.")  # in a multimodal Gemma
QUANTISED = "it belongs to a quantised layer, but the config has no quantization_config that says of what kind"
ADAPTER = "save the adapter on its own and give it as --adapter, or merge the adapter with PEFT's merge_and_unload"
CAUSES = {
    r"\.(qweight|qzeros|g_idx|scales|SCB|weight_packed|\w+_scale(_inv)?|absmax|quant_\w+|blocks)(\.|$)": QUANTISED,
    r"lora_|\.base_layer\.|ia3_|\.modules_to_save\.": ADAPTER,
    r"\.experts\.\d+\.": "is the config's number of experts too low?",
    r"\.bias$": "if the model has biases, its config must say so, as with attention_bias or mlp_bias",
    r"^model\.layers\.\d+\.(input|post_attention)_layernorm\.weight$": "is the config's num_hidden_layers too low?",
}


def stock_names(tensors: Mapping[str, T]) -> dict[str, T]:
    """Without the key or the wrapper that the model was saved under, and without a trainer's state beside it."""
    bodies = sorted(name.removesuffix(ANCHOR) for name in tensors if f".{name}".endswith(f".{ANCHOR}"))
    if len(bodies) > 1:
        raise BadInput(f"it holds several models, under '{bodies[0]}' and '{bodies[1]}'; save one of them on its own")
    if not bodies:
        return dict(tensors)
    body, renamed = bodies[0], {}
    for name, tensor in tensors.items():
        if name in (f"{body}lm_head.weight", f"{body.removesuffix('model.')}lm_head.weight"):
            new = "lm_head.weight"
        elif name.startswith(body):
            new = f"model.{name.removeprefix(body)}"
        elif TRAINING_STATE.search(name.partition(".")[0]):
            continue
        else:
            new = name
        if new in renamed:
            raise BadInput(f"two of its tensors stand for {new}; one is {name}")
        renamed[new] = tensor
    return renamed


def refuse_leftovers(names: Collection[str], used: Collection[str]) -> None:
    """A layer's weight may be there as the published kernel's fields instead."""

    def has_place(name: str) -> bool:
        layer, _, field = name.rpartition(".")
        return (f"{layer}.weight" if field in FIELDS else name) in used or bool(DERIVED.search(name))

    if leftovers := sorted(name for name in names if not has_place(name)):
        known = ((name, cause) for pattern, cause in CAUSES.items() for name in leftovers if re.search(pattern, name))
        name, cause = next(known, (leftovers[0], "remove it if the model does not use it"))
        more = f" (nor have {len(leftovers) - 1} more)" if len(leftovers) > 1 else ""
        raise BadInput(f"the tensor {name} has no place in the model that the config describes{more}: {cause}")
