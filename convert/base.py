"""The dense Llama that a conversion starts from. Its weights are read one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import GenerationConfig

from ..sparse_ops import BadInput
from ..sparse_ops.errors import about
from ..sparse_ops.packed import check_finite
from . import hub
from .config import SamebitsConfig, from_base_settings
from .pickles import read_pickle

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _read_tensor(path: Path, name: str) -> Tensor:
    # Opened anew each time: pages of a file that stays mapped count against the process.
    if path.suffix == ".bin":
        return read_pickle(path)[name]
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _tensor_names(path: Path) -> list[str]:
    if path.suffix == ".bin":
        content = read_pickle(path)
        return list(content) if isinstance(content, dict) else []
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise BadInput(f"{path} is missing, truncated or not a safetensors file: {error}") from error


def _weight_files(name: str | Path) -> list[Path]:
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        folder = hub.resolve(name, [*hub.SMALL_FILES, f"{stem}*.{suffix}"])
        if (single := folder / f"{stem}.{suffix}").exists():
            return [single]
        if (index := folder / f"{stem}.{suffix}.index.json").exists():
            return [folder / shard for shard in sorted(set(hub.read_json(index).get("weight_map", {}).values()))]
    raise BadInput(f"{name} has no model.safetensors or pytorch_model.bin")


@dataclass(frozen=True)
class BaseModel:
    config: SamebitsConfig
    readers: Mapping[str, Callable[[], Tensor]]
    generation_config: GenerationConfig | None = None
    folder: Path | None = None

    def __post_init__(self) -> None:
        # transformers does the same with two different matrices under a config that ties them.
        if self.config.tie_word_embeddings and EMBEDDING in self.readers and HEAD in self.readers:
            embedding, head = self.readers[EMBEDDING](), self.readers[HEAD]()
            self.config.tie_word_embeddings = embedding.data_ptr() == head.data_ptr() or torch.equal(embedding, head)

    @classmethod
    def open(cls, name: str | Path) -> Self:
        """From a hub name or a folder."""
        folder = hub.resolve(name, hub.SMALL_FILES)
        settings = hub.read_json(folder / "config.json")
        with about(name):
            config = from_base_settings(settings)
        readers = {key: partial(_read_tensor, path, key) for path in _weight_files(name) for key in _tensor_names(path)}
        return cls(config, readers, hub.read_generation_config(folder), folder)

    @classmethod
    def of(cls, model: Any) -> Self:
        """From a transformers model in memory."""
        config = from_base_settings(model.config.to_dict())
        if not hasattr(model, "lm_head"):
            raise BadInput(f"a {type(model).__name__} has no lm_head; give a LlamaForCausalLM")
        readers = {name: tensor.cpu for name, tensor in model.state_dict().items()}
        return cls(config, readers, getattr(model, "generation_config", None))

    def weight(self, name: str, *shape: int) -> Tensor:
        if name == EMBEDDING and name not in self.readers and self.config.tie_word_embeddings:
            name = HEAD
        if name not in self.readers:
            raise BadInput(f"the base model has no tensor {name}")
        tensor = self.readers[name]()
        if tensor.shape != shape or not tensor.is_floating_point():
            raise BadInput(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but the config implies floats {list(shape)}"
            )
        check_finite(tensor, f"the base model's {name}")
        return tensor
