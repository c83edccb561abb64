"""Chooses what to time: a checkpoint, a folder of layers, or a named shape."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ...convert import SamebitsForCausalLM, load
from ...convert.config import block_shapes, linear_shapes, parse_config
from ...convert.synthetic import SHAPES, seeded_layer, seeded_model
from ...sparse_ops import BadInput, Native
from ...sparse_ops.modules import Linear
from . import llama_cpp
from .layers import time_layers
from .models import time_model
from .timing import Timing, memory_bandwidth, processor


def machine() -> dict[str, Any]:
    return {
        "processor": processor(),
        "isa": Native().isa,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "memory_gigabytes_per_second": round(memory_bandwidth(), 1),
    }


def _one_of_each(layers: dict[str, Linear]) -> dict[str, Linear]:
    """The first layer of each shape and kind."""
    first = {(layer.m, layer.n, type(layer)): name for name, layer in reversed(layers.items())}
    return {f"{name} {layer.m}×{layer.n}": layer for name, layer in layers.items() if name in first.values()}


def _check_memory(settings: dict[str, Any], peers: set[str]) -> None:
    config = parse_config(settings)
    weights = sum(m * n for m, n in linear_shapes(config).values()) + 2 * config.vocab_size * config.hidden_size
    needed = weights * (2 + 4 * ("transformers" in peers) + 2 * ("llama.cpp" in peers))
    if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise BadInput(
            f"the whole model and its peers need about {needed >> 30} GiB, and this machine has {present >> 30}; "
            "use --only layers, or fewer --peers"
        )


def default_peers() -> set[str]:
    return {"transformers", "llama.cpp"} if llama_cpp.is_installed() else {"transformers"}


def run_suite(
    subject: str,
    *,
    only: str | None,
    sparsity: float,
    bits: int,
    token_counts: Sequence[int],
    prompt_tokens: int,
    rounds: int,
    peers: set[str],
) -> Iterator[Timing]:
    """`sparsity` (0 for no factors) and `bits` apply to a named shape."""
    if "llama.cpp" in peers and not llama_cpp.is_installed():
        raise BadInput("llama.cpp was asked for, but llama-cpp-python and gguf are not installed")
    if not 0 <= sparsity < 1:
        raise BadInput(f"the sparsity is {sparsity}; it must be from 0 up to, but not including, 1")
    model: SamebitsForCausalLM | None = None
    layers: dict[str, Linear] = {}
    if Path(subject).exists():
        loaded = load(Path(subject))
        if isinstance(loaded, SamebitsForCausalLM):
            model, layers = (
                loaded,
                {name: x for name, x in loaded.model.layers.named_modules() if isinstance(x, Linear)},
            )
            if only != "layers":
                _check_memory(model.config.to_dict(), peers)
        elif only == "model":
            raise BadInput(f"{subject} holds single layers, not a whole model")
        else:
            layers = loaded if isinstance(loaded, dict) else {Path(subject).name: loaded}
    elif subject in SHAPES:
        if only != "layers":
            _check_memory(SHAPES[subject], peers)
            model = seeded_model(SHAPES[subject], sparsity or None, bits)
        if only != "model":
            names = {shape: name for name, shape in reversed(block_shapes(parse_config(SHAPES[subject])).items())}
            layers = {
                name: seeded_layer(*shape, sparsity or None, bits, name) for shape, name in reversed(names.items())
            }
    else:
        raise BadInput(f"{subject} does not exist, and is not one of the shapes {', '.join(SHAPES)}")
    return chain(
        time_layers(_one_of_each(layers), token_counts, rounds) if only != "model" else (),
        time_model(model, prompt_tokens, rounds, peers) if model is not None and only != "layers" else (),
    )
