"""The dense Llama that a conversion starts from. Its weights are read one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..sparse_ops import BadInput
from ..sparse_ops.errors import about
from ..sparse_ops.packed import check_finite
from . import hub
from .config import SamebitsConfig, from_base_settings
from .weights import model_readers

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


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
        return cls(config, model_readers(name), hub.read_generation_config(folder), folder)

    @classmethod
    def of(cls, model: Any) -> Self:
        """From a transformers model in memory."""
        config = from_base_settings(model.config.to_dict())
        if not hasattr(model, "lm_head"):
            raise BadInput(f"a {type(model).__name__} has no lm_head; give a LlamaForCausalLM")
        readers = {name: tensor.cpu for name, tensor in model.state_dict().items()}
        return cls(config, readers, getattr(model, "generation_config", None))

    def is_compressed(self, layer: str) -> bool:
        """It may itself be a whole model of the published kernel's layers, which have no dense weight."""
        return f"{layer}.a_col_vals" in self.readers

    def weight(self, name: str, *shape: int) -> Tensor:
        if name == EMBEDDING and name not in self.readers and self.config.tie_word_embeddings:
            name = HEAD
        if name not in self.readers:
            hint = "; give it as --tensors_path too" if self.is_compressed(name.rpartition(".")[0]) else ""
            raise BadInput(f"the base model has no tensor {name}{hint}")
        tensor = self.readers[name]()
        if tensor.shape != shape or tensor.layout != torch.strided or not tensor.is_floating_point():
            raise BadInput(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but the config implies floats {list(shape)}"
            )
        check_finite(tensor, f"the base model's {name}")
        return tensor
