"""One of our own checkpoints as a source."""

from functools import partial
from pathlib import Path

from torch import Tensor

from ...sparse_ops import DenseLinear
from ...sparse_ops.errors import about
from ...sparse_ops.model.architecture import Projection
from ...sparse_ops.model.modules import Linear
from .. import hub
from ..checkpoint import storage
from ..checkpoint.assemble import take_linear
from ..checkpoint.config import read_config, stock_config
from ..checkpoint.layout import architecture
from ..checkpoint.opening import FILES
from .base import BaseModel, Layer
from .weights import Readers

FROM_CONFIG = (".eps", "rotary_emb.frequencies", "rotary_emb.amplitude")


def open_checkpoint(name: str | Path) -> BaseModel | None:
    config_file = hub.resolve(name, hub.SMALL_FILES) / "config.json"
    if not config_file.exists() or hub.read_json(config_file).get("model_type") != "samebits":
        return None
    folder = hub.resolve(name, FILES)
    config, shards = read_config(folder), storage.Shards(folder)
    readers: Readers = {key: partial(shards.read, key) for key in shards.paths if not key.endswith(FROM_CONFIG)}

    def module(layer: str, parts: list[str], m: int, n: int) -> Linear:
        with about(folder):
            return take_linear({part: shards.read(part) for part in parts}, layer, Projection(m, n))

    def stored(layer: str, parts: list[str], m: int, n: int) -> Layer:
        return found.matrix.packed if isinstance(found := module(layer, parts, m, n), DenseLinear) else found  # type: ignore[return-value]

    def floats(layer: str, parts: list[str], m: int, n: int) -> Tensor:
        return module(layer, parts, m, n).to_dense()

    layers = {}
    for layer, (m, n, _) in architecture(config).layers().items():
        parts = [key for key in readers if key.startswith((f"{layer}.matrix.", f"{layer}.a.", f"{layer}.b."))]
        readers = {key: read for key, read in readers.items() if key not in parts}
        layers[layer], readers[f"{layer}.weight"] = partial(stored, layer, parts), partial(floats, layer, parts, m, n)
    with about(name):
        stock, generation = stock_config(config, windowed=True), hub.read_generation_config(folder)
        return BaseModel(stock, readers, generation, (folder,), partial(hub.read_tokenizer, folder), layers)
