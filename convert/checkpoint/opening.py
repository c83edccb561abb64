"""Finds a checkpoint, and opens it for the engine without the seconds that transformers' model classes take."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ...sparse_ops import BadInput, Damaged
from ...sparse_ops.engine.model import Model
from ...sparse_ops.errors import about
from ...sparse_ops.parallel.ranks import Ranks
from .. import hub
from ..digest import map_digest
from . import layout, storage
from .assemble import assemble, take_matrix
from .shares import module_digests, read_share

FILES = [*hub.SMALL_FILES, storage.SHARDS]
SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")


def find_checkpoint(name: str | Path) -> Path:
    """A path that is there, or else a hub name's folder in the cache."""
    return hub.resolve(name, FILES) if hub.is_hub_name(name) else Path(name).expanduser()


@dataclass(frozen=True)
class Opened:
    model: Model
    end_tokens: list[int]
    config: Any

    @cached_property
    def model_hash(self) -> str:
        """If the model is split, every rank must ask."""
        return map_digest(module_digests(nn.ModuleDict({"model": self.model.decoder, "lm_head": self.model.head})))


def end_token_list(ends: Any) -> list[int]:
    """From a config's `eos_token_id`."""
    found = [] if ends is None else ends if isinstance(ends, list) else [ends]
    if any(type(token) is not int for token in found):
        raise BadInput(f"its eos_token_id is {ends!r}; it must be a token id, or a list of them")
    return found


def _describe(folder: Path) -> tuple[Any, list[int]]:
    settings, generation = storage.read_settings(hub.resolve(folder, [])), folder / "generation_config.json"
    with about(folder):
        layout.check_kind(settings)
        if odd := [key for key in SIZES if type(settings.get(key)) is not int]:
            raise Damaged(f"its config.json has no whole number for {odd[0]}")
        layout.check_sizes(settings)
        config = layout.checked(SimpleNamespace(**settings))
        ends = (hub.read_json(generation) if generation.exists() else settings).get("eos_token_id")
        return config, end_token_list(ends)


def open_model(folder: Path, device: torch.device, ranks: Ranks) -> Opened:
    """Checks every tensor against its SHA-256, as `load` does."""
    ranks.take(device)
    config, ends = ranks.together(partial(_describe, folder))
    architecture = layout.architecture(config)
    tensors, take = (
        read_share(folder, ranks, architecture) if ranks.size > 1 else (storage.read_tensors(folder), take_matrix)
    )
    try:
        decoder, head = ranks.together(partial(assemble, architecture, tensors, take))
    except (BadInput, TypeError) as error:
        raise Damaged(f"{folder}: it is damaged, or its config was changed: {error}") from error
    if device.type != "cpu":
        decoder, head = decoder.to(device), head.to(device)
    return Opened(Model(decoder, head, architecture), ends, config)
