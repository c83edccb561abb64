"""Chooses what to time: a checkpoint, a folder of layers, or a named shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ...convert import SamebitsForCausalLM, load
from ...convert.checkpoint.layout import architecture
from ...convert.synthetic import SHAPES, config_of, seeded_layer, seeded_model
from ...sparse_ops import BadInput, Native
from ...sparse_ops.model.architecture import STACKS
from ...sparse_ops.model.modules import Linear
from ..memory import memory_present
from . import llama_cpp
from .timing import memory_bandwidth, processor


def machine(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    return {
        "processor": torch.cuda.get_device_name(device) if on_gpu else processor(),
        "isa": "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if on_gpu else Native().isa,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "memory_gigabytes_per_second": round(memory_bandwidth(device), 1),
    }


def describe(found: dict[str, Any]) -> str:
    return "{processor}, {isa}, {threads} threads; memory reads at {memory_gigabytes_per_second} GB/s".format(**found)


def _check_memory(settings: dict[str, Any], peers: set[str]) -> None:
    weights = sum(map(math.prod, architecture(config_of(settings)).tensor_shapes().values()))
    needed = weights * (2 + 4 * ("transformers" in peers) + 2 * ("llama.cpp" in peers))
    if needed > (present := memory_present()):
        raise BadInput(
            f"the whole model and its peers need about {needed >> 30} GiB, and this machine has {present >> 30}; "
            "use --only layers, or fewer --peers"
        )


def choose_peers(asked: Sequence[str] | None, device: torch.device) -> set[str]:
    if device.type == "cuda":
        if "llama.cpp" in (asked or ()):
            raise BadInput("llama.cpp is timed on the cpu only")
        return {"transformers"} if asked is None else set(asked)
    if asked is None:
        return {"transformers", "llama.cpp"} if llama_cpp.is_installed() else {"transformers"}
    if "llama.cpp" in asked and not llama_cpp.is_installed():
        raise BadInput("llama.cpp was asked for, but llama-cpp-python is not installed")
    return set(asked)


@dataclass(frozen=True)
class Subject:
    """A path, or a named shape with a `sparsity` (0 for no factors) and `bits`."""

    name: str
    sparsity: float
    bits: int

    def __post_init__(self) -> None:
        if not Path(self.name).exists() and self.name not in SHAPES:
            raise BadInput(f"{self.name} does not exist, and is not one of the shapes {', '.join(SHAPES)}")
        if not 0 <= self.sparsity < 1:
            raise BadInput(f"the sparsity is {self.sparsity}; it must be from 0 up to, but not including, 1")

    @cached_property
    def _loaded(self) -> Any:
        return load(Path(self.name)) if Path(self.name).exists() else None

    @property
    def is_whole_model(self) -> bool:
        return self._loaded is None or isinstance(self._loaded, SamebitsForCausalLM)

    def model(self, peers: set[str]) -> SamebitsForCausalLM:
        if not self.is_whole_model:
            raise BadInput(f"{self.name} holds single layers, not a whole model")
        _check_memory(SHAPES[self.name] if self._loaded is None else self._loaded.config.to_dict(), peers)
        return (
            seeded_model(SHAPES[self.name], self.sparsity or None, self.bits) if self._loaded is None else self._loaded
        )

    def layers(self) -> dict[str, Linear]:
        """One of each shape, but for experts."""
        if self._loaded is None:
            shapes = architecture(config_of(SHAPES[self.name])).blocks[0].shapes
            found = {
                name: seeded_layer(*shape, self.sparsity or None, self.bits, name)
                for name, shape in shapes.items()
                if name not in STACKS
            }
        elif self.is_whole_model:
            found = {name: x for name, x in self._loaded.model.layers.named_modules() if isinstance(x, Linear)}
        else:
            found = self._loaded if isinstance(self._loaded, dict) else {Path(self.name).name: self._loaded}
        if not (found := {name: x for name, x in found.items() if x.experts == 1}):
            raise BadInput(f"{self.name} holds only experts, which are timed as part of a whole model")
        first = {(layer.m, layer.n, type(layer)): name for name, layer in reversed(found.items())}
        return {f"{name} {x.m}×{x.n}": x for name, x in found.items() if name in first.values()}
