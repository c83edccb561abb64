"""The model that a conversion starts from. Its weights are read one at a time."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig

from ...sparse_ops import BadInput, DoubleSparseLegacy, SparsifiedLinear
from ...sparse_ops.formats.codes import Codes
from ...sparse_ops.formats.packed import Packed, check_finite
from .. import hub
from ..checkpoint.config import from_stock
from ..checkpoint.layout import architecture, fixed_context
from ..checkpoint.longrope import has_two_lists, with_fixed_rope
from .names import FIELDS, refuse_leftovers
from .stock import check_against_stock
from .weights import Readers

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

Layer = Tensor | DoubleSparseLegacy | list[DoubleSparseLegacy] | Codes | Packed | SparsifiedLinear  # a list, of experts
LayerReaders = Mapping[str, Callable[[int, int], Layer]]  # by module name; each takes the layer's m and n


@dataclass
class BaseModel:
    """Making one refuses any tensor or setting that the exact model would not use."""

    stock_config: Any  # as stock transformers reads it
    readers: Readers  # of floats, by their names in transformers
    generation_config: GenerationConfig | None = None
    paths: tuple[Path, ...] = ()  # the files and folders that it is read from
    tokenizer: Callable[[], Any] = lambda: None
    layers: LayerReaders = field(default_factory=dict)  # those that come in another form, with or without floats
    notes: list[str] = field(default_factory=list)  # what a user should know of how it was read
    max_context: int | None = None  # for which longrope's factors are fixed

    def __post_init__(self) -> None:
        self.fixed_config = with_fixed_rope(self.stock_config, self.max_context)
        self.config, self.adapted = from_stock(self.fixed_config), set[str]()  # the layers that an adapter changed
        shapes = architecture(self.config).tensor_shapes()
        refuse_leftovers(self.readers, shapes)
        if odd := [name for name in self.layers if len(shapes.get(f"{name}.weight", ())) != 2]:
            raise BadInput(f"the layer {odd[0]} has no place in the model that the config describes")
        given = {*self.layers, *["lm_head"] * (self.config.tie_word_embeddings and "model.embed_tokens" in self.layers)}
        for name in shapes:
            if (layer := name.removesuffix(".weight")) not in given and not self.is_compressed(layer):
                self._reader(name)
        check_against_stock(architecture(self.config), self.fixed_config)
        # transformers does the same with two different matrices under a config that ties them.
        if self.config.tie_word_embeddings and EMBEDDING in self.readers and HEAD in self.readers:
            embedding, head = (self.weight(name, *shapes[name]) for name in (EMBEDDING, HEAD))
            self.config.tie_word_embeddings = embedding.data_ptr() == head.data_ptr() or torch.equal(embedding, head)
        self.architecture = architecture(self.config)

    def check_vocabulary(self, checkpoint: str | Path, size: int) -> None:
        """Before the two models' logits are compared. Their added tokens may have other names."""
        tokenizers = [self.tokenizer(), hub.read_tokenizer(Path(checkpoint).expanduser())]
        maps = [x.get_vocab().items() - x.get_added_vocab().items() for x in tokenizers if x is not None]
        if size != self.config.vocab_size or (len(maps) == 2 and not (maps[0] <= maps[1] or maps[1] <= maps[0])):
            raise BadInput(f"the base model has another vocabulary than {checkpoint}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def for_context(self, max_context: int | None) -> Self:
        if max_context is not None:
            return replace(self, max_context=max_context)
        if has_two_lists(self.stock_config):
            self.note(
                f"its context is limited to {fixed_context(self.config)} tokens, for which longrope's short factors "
                f"were fixed; --max_context can be up to {self.stock_config.max_position_embeddings}"
            )
        return self

    def like(self, config: Any) -> Self:
        """With the longrope factors of a checkpoint that it is to be compared with."""
        context = fixed_context(config)
        return replace(self, max_context=context) if context and has_two_lists(self.stock_config) else self

    def with_layers(self, layers: LayerReaders) -> Self:
        (other := copy.copy(self)).layers = {**self.layers, **layers}
        return other

    def layer(self, name: str, m: int, n: int) -> Layer:
        layer = self.layers[name](m, n) if name in self.layers else self.weight(f"{name}.weight", m, n)
        if f"{name}.weight" == EMBEDDING and not isinstance(layer, Tensor | Codes) and getattr(layer, "SPARSE", True):
            raise BadInput("an embedding must be dense")
        if not isinstance(layer, Packed | Codes):
            return layer
        if (shape := (layer.rows, layer.columns) if isinstance(layer, Packed) else layer.codes.shape) != (m, n):
            raise BadInput(f"its integers are {shape[0]}×{shape[1]}, but the config implies {m}×{n}")
        if isinstance(layer, Codes):
            return layer
        return layer.checked(n, {part: layer.tensors[part] for part in layer.STORED})

    def original(self, name: str, m: int, n: int) -> Tensor | None:
        """The floats that a layer in another form stands for, if they are here too."""
        return self.weight(f"{name}.weight", m, n) if f"{name}.weight" in self.readers else None

    def dense(self, name: str, m: int, n: int) -> Tensor:
        """The layer as float32, whatever its form."""
        match layer := self.layer(name, m, n):
            case DoubleSparseLegacy():
                return torch.matmul(*layer.dense())
            case list():
                return torch.cat([torch.matmul(*expert.dense()) for expert in layer])
            case SparsifiedLinear():
                return layer.to_dense()
            case Codes():  # by the source's own library, where that decodes them
                return self.weight(f"{name}.weight", m, n).float()
            case Packed():
                return layer.floats()
        return layer.float()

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
