"""Quantised models in transformers' layout: a config that names the method, and several tensors for each layer."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ....sparse_ops import BadInput
from ....sparse_ops.errors import about
from ....sparse_ops.formats.codes import Codes
from ....sparse_ops.formats.packed import check_finite
from ....sparse_ops.model.architecture import Projection
from ... import hub
from ..weights import Readers
from . import bitsandbytes, compressed_tensors, fp8, gptq, mlx, mxfp4
from .parts import Parts, Settings


class Method(NamedTuple):
    check: Callable[[Settings], list[str]]  # refuses what it cannot read, and lists what concerns only activations
    decode: Callable[[Parts, Settings], Codes | Tensor]


METHODS = {
    "gptq": Method(gptq.check_gptq, gptq.decode_gptq),
    "awq": Method(gptq.check_awq, gptq.decode_awq),
    "compressed-tensors": Method(compressed_tensors.check, compressed_tensors.decode),
    "fp8": Method(fp8.check, fp8.decode),
    "bitsandbytes": Method(bitsandbytes.check, bitsandbytes.decode),
    "mlx": Method(mlx.check, mlx.decode),
    "mxfp4": Method(mxfp4.check, mxfp4.decode),
}
KEYS = ("quantization_config", "compression_config", "quantization")  # of a config; the last is MLX's
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # older tools put the settings only there
ACTIVATIONS = re.compile(r"\.((input|output|activation|[qkv]|kv|prob)_(global_)?(scale|zero_point))$")


@dataclass(frozen=True)
class Quantisation:
    method: str
    settings: Settings
    notes: list[str] = field(default_factory=list)  # to which a layer may add as it is read

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise BadInput(
                f"the quantisation method '{self.method}' is unsupported; it must be one of {', '.join(METHODS)}"
            )
        METHODS[self.method].check(self.settings)

    def _layer(self, name: str, readers: Readers, m: int, n: int) -> Codes | Tensor:
        layer = METHODS[self.method].decode(parts := Parts(name, m, n, readers, self.notes), self.settings)
        if "bias" in parts and parts.take("bias", None).any():  # AutoGPTQ gives every layer one, of zeros
            raise BadInput(f"the tensor {name}.bias is not zero, but the config says that the layer has no bias")
        if odd := {*readers} - parts.taken:
            raise BadInput(f"the tensor {name}.{min(odd)} has no place in this model's {self.method} layers")
        if isinstance(layer, Tensor):
            if layer.shape != (m, n):
                raise parts.wrong("weight", layer, f"the config implies {[m, n]}")
            check_finite(layer, f"{name}.weight")
        return layer

    def _floats(self, name: str, readers: Readers, m: int, n: int) -> Tensor:
        with about(name):
            layer = self._layer(name, readers, m, n)
        return layer if isinstance(layer, Tensor) else layer.floats()

    def split(self, stored: Readers, shapes: Mapping[str, Projection]) -> tuple[Readers, dict[str, Any]]:
        """Readers of floats, and those of the layers as they are stored."""
        readers = {name: read for name, read in stored.items() if not ACTIVATIONS.search(name)}
        if self.method in ("gptq", "awq") and not any(name.endswith(".qweight") for name in readers):
            raise BadInput(
                f"its settings say {self.method}, but the weights that were read have no qweight. Are there two models?"
            )
        owned: dict[str, Readers] = defaultdict(dict)
        for name in list(readers):
            layer = next(
                (name[: dot.start()] for dot in re.finditer(r"\.", name) if name[: dot.start()] in shapes), None
            )
            if layer and not (shapes[layer].bias and name == f"{layer}.bias"):
                owned[layer][name.removeprefix(f"{layer}.")] = readers.pop(name)
        layers = {layer: partial(self._layer, layer, parts) for layer, parts in owned.items()}
        readers |= {f"{x}.weight": partial(self._floats, x, parts, *shapes[x][:2]) for x, parts in owned.items()}
        unapplied = METHODS[self.method].check(self.settings)
        unapplied += sorted({f"the tensors {found[1]}" for name in stored if (found := ACTIVATIONS.search(name))})
        if unapplied:
            self.notes.append(f"not applied, since activations keep 16 bits here: {', '.join(unapplied)}")
        return readers, layers


def find_quantisation(config: Mapping[str, Any], folder: Path | None = None) -> Quantisation | None:
    given = [(config[key], "mlx" if key == "quantization" else None) for key in KEYS if config.get(key)]
    if folder is not None:
        given += [(hub.read_json(folder / name), x) for name, x in SIDE_FILES.items() if (folder / name).exists()]
    if not given:
        return None
    if not all(isinstance(settings, dict) for settings, _ in given):
        raise BadInput("the config's quantization_config is not an object")
    settings = {key: x for one, _ in reversed(given) for key, x in one.items()}
    for key in ("quant_method", "checkpoint_format", "format", "version"):
        if len(values := {str(one[key]).lower() for one, _ in given if one.get(key)}) > 1:
            raise BadInput(f"its config and the file beside it disagree on {key}: {' or '.join(sorted(values))}")
    implied = "bitsandbytes" if "load_in_8bit" in settings else next((x for _, x in given if x), None)
    method = settings.get("quant_method") or implied
    return Quantisation(str(method).lower(), settings)
