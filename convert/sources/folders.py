"""A model as transformers saves it, with floats or with another tool's quantised layers."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ...sparse_ops.errors import about
from .. import hub
from ..checkpoint.config import from_stock, parse_base_config
from ..checkpoint.layout import architecture
from .base import BaseModel
from .quantised import KEYS, Quantisation, find_quantisation
from .weights import Readers, model_readers


def unquantised_config(settings: Mapping[str, Any]) -> Any:
    return parse_base_config({key: x for key, x in settings.items() if key not in KEYS})


def base_model(stock: Any, readers: Readers, quantisation: Quantisation | None, **others: Any) -> BaseModel:
    if quantisation is None:
        return BaseModel(stock, readers, **others)
    readers, layers = quantisation.split(readers, architecture(from_stock(stock)))
    return BaseModel(stock, readers, layers=layers, notes=quantisation.notes, **others)


def open_folder(name: str | Path) -> BaseModel:
    settings = hub.read_json((folder := hub.resolve(name, hub.SMALL_FILES)) / "config.json")
    with about(name):  # before any weights are fetched
        from_stock(stock := unquantised_config(settings))
        quantisation = find_quantisation(settings, folder)
    readers = model_readers(name, settings.get("transformers_weights"), any_name=quantisation is not None)
    generation, tokenizer = hub.read_generation_config(folder), partial(hub.read_tokenizer, folder)
    with about(name):
        return base_model(
            stock, readers, quantisation, generation_config=generation, paths=(folder,), tokenizer=tokenizer
        )
