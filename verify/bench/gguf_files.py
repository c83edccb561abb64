"""GGUF files for llama.cpp to run as a peer. They have no tokenizer, since it is given token ids."""

import ctypes
import logging
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...convert.calibration.blocks import FloatModel, watching
from ...convert.checkpoint.config import SamebitsConfig
from ...convert.checkpoint.layout import architecture, family
from ...convert.sources.base import HEAD, BaseModel
from ...sparse_ops import BadInput, seeded
from ...sparse_ops.model.architecture import ROTARY, STACKS, Architecture

KINDS = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}  # llama.cpp's name for a family
KINDS |= {"mixtral": "llama", "qwen3_moe": "qwen3moe"}


def _renamer(config: SamebitsConfig) -> Callable[[str], str]:
    from ...convert.sources.gguf.names import file_names

    return file_names(KINDS[family(config)], architecture(config))


def _rope_divisors(model: Architecture) -> Tensor:
    plain = model.ropes[ROTARY]["rope_theta"] ** (-torch.arange(0, model.head_dim, 2) / model.head_dim)
    return plain / model.rotaries()[f"model.{ROTARY}"].frequencies


def check_family(config: SamebitsConfig) -> None:
    model = architecture(config)
    if family(config) not in KINDS:
        raise BadInput(f"llama.cpp is a peer only for the families {', '.join(KINDS)}; leave it out of --peers")
    if model.stacks and not all(block.experts and block.experts.renormalised for block in model.blocks):
        raise BadInput("llama.cpp's mixtures have experts in every block, whose shares add up to 1")


def check_writable(config: SamebitsConfig) -> None:
    check_family(config)
    rotary = (model := architecture(config)).rotaries()[f"model.{ROTARY}"]
    is_scaled = model.ropes[ROTARY].get("rope_type", "default") != "default"
    if is_scaled and (KINDS[family(config)] != "llama" or float(rotary.amplitude) != 1):
        raise BadInput("no GGUF file can be written for a model of this family and kind of RoPE")


def _write(
    path: Path, config: SamebitsConfig, kind: str, tensor: Callable[[str, tuple[int, ...], bool], np.ndarray]
) -> None:
    """`tensor` gives float32 where it is told to, and else `kind`."""
    import gguf

    model, rename = architecture(config), _renamer(config)
    writer = gguf.GGUFWriter(path, KINDS[family(config)], use_temp_file=True)
    writer.add_context_length(model.max_positions)
    writer.add_embedding_length(model.width)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(len(model.blocks))
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_dim)
    writer.add_value_length(model.head_dim)
    writer.add_rope_dimension_count(model.head_dim)
    writer.add_rope_freq_base(model.ropes[ROTARY]["rope_theta"])
    writer.add_layer_norm_rms_eps(model.norm_eps)
    writer.add_vocab_size(model.vocabulary)
    writer.add_tokenizer_model("none")
    if experts := model.blocks[0].experts:
        writer.add_expert_count(experts.count)
        writer.add_expert_used_count(experts.chosen)
        writer.add_expert_feed_forward_length(model.blocks[0].projections[STACKS[2]].n)
    if KINDS[family(config)] == "llama" and model.ropes[ROTARY].get("rope_type", "default") != "default":
        writer.add_tensor("rope_freqs.weight", _rope_divisors(model).numpy())
    for name, shape in model.tensor_shapes().items():
        if name != HEAD or not model.tied:
            layer = name.removesuffix(".weight")
            is_float = len(shape) == 1 or layer in model.routers
            data, stored = tensor(name, shape, is_float), None if is_float else gguf.GGMLQuantizationType[kind]
            data = data.reshape(model.experts_in(layer), -1, data.shape[1]) if layer in model.stacks else data
            writer.add_tensor(rename(name), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_filler(path: Path, config: SamebitsConfig, kind: str) -> None:
    """A model of the same shape, for timing: llama.cpp's speed does not depend on the weights' values."""
    import gguf

    @cache
    def filler(shape: tuple[int, ...], floats: str | bool) -> np.ndarray:
        if floats:  # each router has its own, so that they choose different experts
            return np.ones(shape, np.float32) if len(shape) == 1 else seeded.uniform(shape, str(floats)).numpy()
        some = seeded.uniform((min(shape[0], 512), shape[1]), "gguf").numpy() * shape[1] ** -0.5
        rows = gguf.quants.quantize(some, gguf.GGMLQuantizationType[kind])
        return np.resize(rows, (shape[0], rows.shape[1]))

    _write(path, config, kind, lambda name, shape, is_float: filler(shape, is_float and name))


def write_float16(path: Path, base: BaseModel) -> None:
    def tensor(name: str, shape: tuple[int, ...], is_float: bool) -> np.ndarray:
        x = base.weight(name, *shape)
        if KINDS[family(base.config)] == "llama" and (".q_proj." in name or ".k_proj." in name):
            halves = x.unflatten(0, (-1, 2, base.architecture.head_dim // 2))  # its RoPE pairs neighbours instead
            x = halves.transpose(1, 2).reshape(shape)
        return x.to(torch.float32 if is_float else torch.float16).numpy()

    _write(path, base.config, "F16", tensor)


@torch.no_grad()
def importance(model: FloatModel, ids: Tensor) -> dict[str, Tensor]:
    """Each layer's mean squared inputs, which is what llama.cpp calls an importance matrix."""
    found: dict[str, Tensor] = {}
    stream, rename = model.embed(ids), _renamer(model.base.config)
    for index, layout in enumerate(model.base.architecture.blocks):
        block, sums = model.block(index, quick=True), {name: torch.zeros(n) for name, (_, n) in layout.shapes.items()}
        for i, x in enumerate(stream):
            with watching(block, [f">{name}" for name in sums]) as seen:
                stream[i] = model.run(block, x)
            for name, total in sums.items():
                total += seen[f">{name}"].square().flatten(0, -2).sum(0)
        for name, x in ((f"model.layers.{index}.{name}", x) for name, x in sums.items()):
            found[rename(f"{name}.weight")] = (x / ids.numel()).repeat(model.layout.experts_in(name))
    return found


def file_type(kind: str) -> int:
    import llama_cpp

    if (number := getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}", None)) is None:
        raise BadInput(f"llama.cpp has no type '{kind}'; it has such as Q4_0, Q4_K_M, IQ4_XS and Q8_0")
    return number


def quantise(source: Path, target: Path, kind: str, squares: Mapping[str, Tensor]) -> None:
    """By llama.cpp itself."""
    import llama_cpp

    entries: Any = (llama_cpp.llama_model_imatrix_data * (len(squares) + 1))()  # an empty one ends them
    for entry, (name, x) in zip(entries, squares.items(), strict=False):
        entry.name, entry.data, entry.size = (
            name.encode(),
            ctypes.cast(x.data_ptr(), ctypes.POINTER(ctypes.c_float)),
            len(x),
        )
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread, options.imatrix = file_type(kind), torch.get_num_threads(), entries
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)  # or it warns of each tensor of an odd width
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise BadInput(f"llama.cpp could not quantise this model to {kind}")


def tensor_bytes(path: Path) -> dict[str, int]:
    import gguf

    return {x.name: int(x.n_bytes) for x in gguf.GGUFReader(path).tensors}
