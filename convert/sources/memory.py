"""A model that transformers or PEFT has loaded."""

import json
import re
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...sparse_ops import BadInput
from .base import BaseModel
from .edits import refuse_edits
from .folders import base_model, unquantised_config
from .lora.adapters import Adapter
from .lora.merging import with_adapter
from .quantised import Quantisation, find_quantisation
from .weights import Readers

UNPACKED_KERNELS = ("Torch", "Triton")  # gptqmodel's others reorder their weights as they load
OF_AN_ADAPTER = re.compile(r"(.*)\.(lora_[A-Za-z_]+|modules_to_save)\.([^.]+)(\..*)?")


def _quantisation(model: nn.Module, settings: dict[str, Any]) -> Quantisation | None:
    """gptqmodel changes its tensors as it loads them, and again when they first run."""
    layers: dict[str, Any] = {
        name: x for name, x in model.named_modules() if "qweight" in (*x._buffers, *x._parameters)
    }
    for name, x in layers.items():
        if not type(x).__name__.startswith(UNPACKED_KERNELS) or x.qweight.dtype != x.qzeros.dtype:
            raise BadInput(
                f"{name} is a {type(x).__name__} that has repacked its weights; convert the model from its files"
            )
    if (settings.get("quantization_config") or {}).get("quant_method") == "gguf":  # which transformers has dequantised
        return None
    if not settings.get("quantization_config") and any(hasattr(x, "quantization_scheme") for x in model.modules()):
        raise BadInput("its config does not yet say how it is quantised; save the model, and convert that")
    found = find_quantisation(settings)
    if found is not None and found.method == "gptq" and layers:
        is_version_2 = next(iter(layers.values())).qzero_format() == 2
        return replace(found, settings={**found.settings, "checkpoint_format": "gptq_v2" if is_version_2 else "gptq"})
    return found


def _adapter(model: Any, readers: Readers) -> tuple[Readers, Adapter | None]:
    """The base model's own tensors, and the adapter that is in use."""
    layers = {name: x for name, x in model.named_modules() if hasattr(x, "base_layer") and hasattr(x, "lora_A")}
    if not layers:
        return readers, None
    active = {name for x in layers.values() for name in x.active_adapters}
    if len(active) != 1 or any(x.merged or x.disable_adapters for x in layers.values()):
        raise BadInput(
            "exactly one adapter must be active, and not merged; else give the model that merge_and_unload returns"
        )
    found = {key: OF_AN_ADAPTER.fullmatch(key) for key in readers if ".quant_linear_module." not in key}  # an alias
    chosen = {f"{x[1]}.{x[2]}{x[4] or ''}": readers[key] for key, x in found.items() if x and x[3] in active}
    adapter = Adapter(model.peft_config[name := min(active)].to_dict(), chosen)
    if odd := [key for key, x in layers.items() if x.scaling.get(name, adapter.scaling(key)) != adapter.scaling(key)]:
        raise BadInput(f"{odd[0]} has another scaling than its adapter's config gives; the exact model would lose that")
    own = {re.sub(r"\.(base_layer|original_module)\.", ".", key): readers[key] for key, x in found.items() if not x}
    return own, adapter


def from_memory(given: Any) -> BaseModel:
    is_lora = hasattr(given, "get_base_model") and not given.active_peft_config.is_prompt_learning
    if not isinstance(model := given.get_base_model() if is_lora else given, PreTrainedModel):
        raise BadInput(f"a {type(model).__name__} cannot be converted; give the transformers model inside it")
    if not hasattr(model, "lm_head"):
        raise BadInput(f"a {type(model).__name__} has no lm_head; give the model for causal language modelling")
    if model.config.model_type == "gemma3":
        raise BadInput("an exact model would lose its vision tower; convert its folder, which gives the text model")
    state, settings = model.state_dict(), json.loads(model.config.to_json_string(use_diff=False))
    if absent := [name for name, tensor in state.items() if getattr(tensor, "is_meta", False)]:
        raise BadInput(f"{absent[0]} is on the meta device; load the whole model, or convert it from its files")
    readers, adapter = _adapter(model, {name: partial(Tensor.cpu, tensor) for name, tensor in state.items()})
    stock, generation = unquantised_config(model.config.to_dict()), getattr(model, "generation_config", None)
    base = base_model(stock, readers, _quantisation(model, settings), generation_config=generation)
    refuse_edits(model)
    return base if adapter is None else with_adapter(base, adapter)
