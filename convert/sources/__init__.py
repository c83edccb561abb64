"""Where weights come from. A source gives each layer as floats, as two factors, or as codes or integers."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from .. import hub
from .base import BaseModel
from .checkpoints import open_checkpoint
from .folders import open_folder
from .gguf import open_gguf
from .lora import adapters
from .lora.merging import with_adapter

# Each gives None for what is not of its kind. A folder in transformers' layout is tried after them all.
SOURCES: list[Callable[[str | Path], BaseModel | None]] = [open_gguf, open_checkpoint]


def _is_adapter(name: str | Path) -> bool:
    is_folder = not Path(name).expanduser().is_file() and hub.split_file(name)[1] is None
    return is_folder and (hub.resolve(name, hub.SMALL_FILES) / adapters.CONFIG).exists()


def _open(name: str | Path) -> BaseModel:
    return next(base for source in (*SOURCES, open_folder) if (base := source(name)) is not None)


def _base_of(adapter: adapters.Adapter, name: str | Path) -> BaseModel:
    """The model beside it, or else the one that it names."""
    files = hub.list_files(name)
    if "config.json" in files and any(x.startswith(("model", "pytorch_model")) for x in files):
        return open_folder(name)
    named, revision = adapter.settings.get("base_model_name_or_path"), adapter.settings.get("revision")
    try:
        if not isinstance(named, str) or not named or _is_adapter(named):
            raise BadInput("it names no whole model")
        return _open(f"{named}@{revision}" if revision and not Path(named).exists() else named)
    except BadInput as error:
        raise BadInput(f"{name} is an adapter; give it as --adapter beside its --base_model, since {error}") from error


@hub.asking_once()
def open_source(name: str | Path, adapter: str | Path | None = None, max_context: int | None = None) -> BaseModel:
    """From a hub name or a path. `name` may itself be an adapter."""
    if name == "":  # an unset shell variable, which Path would read as "."
        raise BadInput("the base model's name is empty")
    is_adapter = _is_adapter(name)
    if adapter is None and not is_adapter:
        return _open(name).for_context(max_context)
    if adapter is not None and is_adapter:
        raise BadInput(
            f"{name} holds an adapter of its own; convert that first, and give the checkpoint as --base_model"
        )
    found, folder = adapters.read_adapter(name if adapter is None else adapter)
    base = (_base_of(found, name) if is_adapter else _open(name)).for_context(max_context)
    with about(adapter or name):
        merged = with_adapter(base, found)
    base.tokenizer = cache(base.tokenizer)
    tokenizer = adapters.adapter_tokenizer(folder, base.tokenizer)
    merged.paths, merged.tokenizer = (*base.paths, folder), lambda: tokenizer
    merged.generation_config = adapters.adapter_generation(folder, base, tokenizer)
    if is_adapter:
        merged.note(f"{name} is an adapter, and was merged into the model in {base.paths[0]}")
    return merged
