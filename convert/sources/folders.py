"""A model as transformers saves it, with floats or with another tool's quantised layers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...sparse_ops.errors import about
from .. import hub
from ..checkpoint.config import from_stock, parse_base_config
from ..checkpoint.layout import architecture
from .base import BaseModel
from .experts import each_expert, stacked, unfused
from .names import VISION
from .quantised import KEYS, Quantisation, find_quantisation
from .weights import Readers, model_readers


def unquantised_config(settings: Mapping[str, Any]) -> Any:
    return parse_base_config({key: x for key, x in settings.items() if key not in KEYS})


def base_model(stock: Any, readers: Readers, quantisation: Quantisation | None, **others: Any) -> BaseModel:
    model, layers = architecture(from_stock(stock)), dict[str, Any]()
    readers, notes = unfused(readers, model), [] if quantisation is None else quantisation.notes
    if quantisation is not None:
        readers, layers = quantisation.split(readers, replace(model, tied=False).layers() | each_expert(model))
    stacked(readers, layers, model, notes)
    return BaseModel(stock, readers, layers=layers, notes=notes, **others)


def open_folder(name: str | Path) -> BaseModel:
    settings = hub.read_json((folder := hub.resolve(name, hub.SMALL_FILES)) / "config.json")
    with about(name):  # before any weights are fetched
        from_stock(stock := unquantised_config(settings))
        quantisation = find_quantisation(settings, folder)
    readers = model_readers(name, settings.get("transformers_weights"), any_name=quantisation is not None)
    vision = [key for key in readers if settings["model_type"] == "gemma3" and VISION.match(key)]
    readers = {key: read for key, read in readers.items() if key not in vision}
    generation, tokenizer = hub.read_generation_config(folder), partial(hub.read_tokenizer, folder)
    with about(name):
        base = base_model(
            stock, readers, quantisation, generation_config=generation, paths=(folder,), tokenizer=tokenizer
        )
    if vision:
        base.note(f"only the text model is converted, without the {len(vision)} tensors that read images")
    return base
