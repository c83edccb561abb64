"""One of our own checkpoints as a source."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...sparse_ops import Damaged, DenseLinear
from ...sparse_ops.errors import about
from ...sparse_ops.model.architecture import Architecture, Projection
from ...sparse_ops.model.modules import Linear
from .. import hub
from ..checkpoint import storage
from ..checkpoint.assemble import take_linear, tensors_of
from ..checkpoint.config import read_config, stock_config
from ..checkpoint.layout import architecture
from ..checkpoint.opening import FILES
from .base import BaseModel, Layer
from .weights import Readers


def _from_config(model: Architecture) -> dict[str, Tensor]:
    """The tensors that a conversion makes anew."""
    eps = torch.tensor([model.norm_eps], dtype=torch.float32)
    return {f"{norm}.eps": eps for norm in model.norms()} | tensors_of(model.settings().items())


def open_checkpoint(name: str | Path) -> BaseModel | None:
    config_file = hub.resolve(name, hub.SMALL_FILES) / "config.json"
    if not config_file.exists() or hub.read_json(config_file).get("model_type") != "samebits":
        return None
    folder = hub.resolve(name, FILES)
    config, shards = read_config(folder), storage.Shards(folder)
    readers: Readers = {key: partial(shards.read, key) for key in shards.paths}
    for key, expected in _from_config(model := architecture(config)).items():
        if key not in readers or not torch.equal(readers.pop(key)(), expected):
            raise Damaged(f"{folder}: it is damaged, or its config was changed: the tensor {key} disagrees with it")

    def module(layer: str, parts: list[str], m: int, n: int) -> Linear:
        with about(folder):
            return take_linear(
                {part: shards.read(part) for part in parts}, layer, Projection(m, n), experts=model.experts_in(layer)
            )

    def stored(layer: str, parts: list[str], m: int, n: int) -> Layer:
        return found.matrix.packed if isinstance(found := module(layer, parts, m, n), DenseLinear) else found  # type: ignore[return-value]

    def floats(layer: str, parts: list[str], m: int, n: int) -> Tensor:
        return module(layer, parts, m, n).to_dense()

    for norm in model.norms() if model.norm_offset else ():
        readers[f"{norm}.weight"] = partial(lambda key: shards.read(key) - model.norm_offset, f"{norm}.weight")
    layers = {}
    for layer, (m, n, _) in model.layers().items():
        parts = [key for key in readers if key.startswith((f"{layer}.matrix.", f"{layer}.a.", f"{layer}.b."))]
        readers = {key: read for key, read in readers.items() if key not in parts}
        layers[layer], readers[f"{layer}.weight"] = partial(stored, layer, parts), partial(floats, layer, parts, m, n)
    with about(name):
        stock, generation = stock_config(config), hub.read_generation_config(folder)
        return BaseModel(stock, readers, generation, (folder,), partial(hub.read_tokenizer, folder), layers)
