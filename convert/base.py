"""The dense Llama that a conversion starts from. Its weights are read one at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from ..sparse_ops import BadInput
from ..sparse_ops.errors import about
from ..sparse_ops.packed import check_finite
from . import hub
from .config import SamebitsConfig, from_base_settings, parse_base_config, tensor_shapes
from .edits import refuse_edits
from .names import ADAPTER, FIELDS, refuse_leftovers
from .stock import check_against_stock
from .weights import Readers, model_readers

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class BaseModel:
    """Making one refuses any tensor or setting that the exact model would not use."""

    stock_config: Any  # as stock transformers reads it
    config: SamebitsConfig
    readers: Readers
    generation_config: GenerationConfig | None = None
    folder: Path | None = None

    def __post_init__(self) -> None:
        shapes = tensor_shapes(self.config)
        refuse_leftovers(self.readers, shapes)
        for name in shapes:
            if not self.is_compressed(name.removesuffix(".weight")):
                self._reader(name)
        check_against_stock(self.config, self.stock_config)
        # transformers does the same with two different matrices under a config that ties them.
        if self.config.tie_word_embeddings and EMBEDDING in self.readers and HEAD in self.readers:
            embedding, head = (self.weight(name, *shapes[name]) for name in (EMBEDDING, HEAD))
            self.config.tie_word_embeddings = embedding.data_ptr() == head.data_ptr() or torch.equal(embedding, head)

    @classmethod
    def open(cls, name: str | Path) -> Self:
        """From a hub name or a folder."""
        if name == "":  # an unset shell variable, which Path would read as "."
            raise BadInput("the base model's name is empty")
        folder = hub.resolve(name, hub.SMALL_FILES)
        if (adapter := folder / "adapter_config.json").exists():
            raise BadInput(f"{adapter} describes an adapter, which transformers would apply; {ADAPTER}")
        settings = hub.read_json(folder / "config.json")
        with about(name):
            stock, config = parse_base_config(settings), from_base_settings(settings)
        readers = model_readers(name, settings.get("transformers_weights"))
        generation = hub.read_generation_config(folder)
        with about(name):
            return cls(stock, config, readers, generation, folder)

    @classmethod
    def of(cls, model: Any) -> Self:
        """From a transformers model in memory."""
        if not isinstance(model, PreTrainedModel):
            raise BadInput(
                f"a {type(model).__name__} cannot be converted; give the transformers model inside it, "
                "which PEFT's merge_and_unload returns"
            )
        if not hasattr(model, "lm_head"):
            raise BadInput(f"a {type(model).__name__} has no lm_head; give a LlamaForCausalLM")
        settings, state = model.config.to_dict(), model.state_dict()
        if absent := [name for name, tensor in state.items() if getattr(tensor, "is_meta", False)]:
            raise BadInput(f"{absent[0]} is on the meta device; load the whole model, or convert it from its files")
        readers: Readers = {name: partial(Tensor.cpu, tensor) for name, tensor in state.items()}
        generation = getattr(model, "generation_config", None)
        base = cls(parse_base_config(settings), from_base_settings(settings), readers, generation)
        refuse_edits(model)
        return base

    def is_compressed(self, layer: str) -> bool:
        """It may itself be a whole model of the published kernel's layers, which have no dense weight."""
        return any(f"{layer}.{field}" in self.readers for field in FIELDS)

    def _reader(self, name: str) -> Callable[[], Tensor]:
        if name in (EMBEDDING, HEAD) and name not in self.readers and self.config.tie_word_embeddings:
            name = HEAD if HEAD in self.readers else EMBEDDING
        if name not in self.readers:
            hint = "; give it as --tensors_path too" if self.is_compressed(name.rpartition(".")[0]) else ""
            raise BadInput(f"the base model has no tensor {name}{hint}")
        return self.readers[name]

    def weight(self, name: str, *shape: int) -> Tensor:
        tensor = self._reader(name)()
        if tensor.shape != shape or tensor.layout != torch.strided or not tensor.is_floating_point():
            raise BadInput(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, but the config implies floats {list(shape)}"
            )
        tensor = tensor.float() if tensor.element_size() == 1 else tensor  # torch can do little with float8
        check_finite(tensor, f"the base model's {name}")
        return tensor
