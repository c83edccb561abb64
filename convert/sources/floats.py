"""A model with floating-point weights, as transformers saves it or holds it."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from .. import hub
from ..checkpoint.config import from_stock, parse_base_config
from .base import BaseModel
from .edits import refuse_edits
from .names import ADAPTER
from .weights import Readers, model_readers


def open_floats(name: str | Path) -> BaseModel:
    folder = hub.resolve(name, hub.SMALL_FILES)
    if (adapter := folder / "adapter_config.json").exists():
        raise BadInput(f"{adapter} describes an adapter, which transformers would apply; {ADAPTER}")
    settings = hub.read_json(folder / "config.json")
    with about(name):
        stock = parse_base_config(settings)
        from_stock(stock)  # before any weights are fetched
    readers, generation = model_readers(name, settings.get("transformers_weights")), hub.read_generation_config(folder)
    with about(name):
        return BaseModel(stock, readers, generation, folder)


def from_memory(model: Any) -> BaseModel:
    if not isinstance(model, PreTrainedModel):
        raise BadInput(
            f"a {type(model).__name__} cannot be converted; give the transformers model inside it, "
            "which PEFT's merge_and_unload returns"
        )
    if not hasattr(model, "lm_head"):
        raise BadInput(f"a {type(model).__name__} has no lm_head; give a LlamaForCausalLM")
    state = model.state_dict()
    if absent := [name for name, tensor in state.items() if getattr(tensor, "is_meta", False)]:
        raise BadInput(f"{absent[0]} is on the meta device; load the whole model, or convert it from its files")
    readers: Readers = {name: partial(Tensor.cpu, tensor) for name, tensor in state.items()}
    base = BaseModel(parse_base_config(model.config.to_dict()), readers, getattr(model, "generation_config", None))
    refuse_edits(model)
    return base
