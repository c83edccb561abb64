"""Ways out of samebits: a plain dense model, or the factors as `a` and `b` files."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from ..sparse_ops import BadInput, SparsifiedLinear
from ..sparse_ops.model.modules import Embedding, Linear, RMSNorm
from . import hub
from .checkpoint import storage
from .checkpoint.config import stock_config
from .hf import SamebitsForCausalLM
from .sources.factor_files import short_name, write_factors
from .staging import reading, staged_folder
from .staging.kinds import INDEX, LEGACY, STOCK_MODEL


def _dense_weights(model: SamebitsForCausalLM, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    for name, module in model.named_modules():
        if isinstance(module, Embedding):
            weights = {"weight": module.matrix.to_dense()}
        elif isinstance(module, RMSNorm):
            weights = {"weight": module.weight.detach()}
        elif isinstance(module, Linear) and not (name == "lm_head" and model.config.tie_word_embeddings):
            weights = {"weight": module.to_dense()} | ({} if module.bias is None else {"bias": module.bias})
        else:
            continue
        weights = {f"{name}.{key}": x.to(dtype) for key, x in weights.items()}
        if not all(x.isfinite().all() for x in weights.values()):
            raise BadInput(f"{short_name(name)}: its values are too large for {dtype}")
        yield weights


def _write_stock_config(folder: Path, model: SamebitsForCausalLM, dtype: torch.dtype) -> None:
    config = stock_config(model.config, windowed=True)
    config.architectures, config.dtype = [type(config).__name__.replace("Config", "ForCausalLM")], dtype
    rope = dict(config.rope_parameters)  # transformers 4 reads only the older keys, and would take its defaults
    older = {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else rope}
    (folder / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | older, indent=2), "utf-8")
    model.generation_config.to_json_file(folder / "generation_config.json")


def export_hf(
    model: SamebitsForCausalLM,
    output: str | Path,
    overwrite: bool = False,
    dtype: torch.dtype = torch.float32,
    tokenizer_from: Path | None = None,
) -> Path:
    """A stock model whose weights are `a @ b`, multiplied in ordinary floating point."""
    model.check_unmodified()
    with reading(tokenizer_from), staged_folder(output, overwrite, STOCK_MODEL) as folder:
        _write_stock_config(folder, model, dtype)
        if tokenizer_from and (tokenizer := hub.read_tokenizer(tokenizer_from)) is not None:
            tokenizer.save_pretrained(folder)
        written: list[list[str]] = []
        size = 0
        for shard in storage.in_shards(_dense_weights(model, dtype)):
            storage.write_shard(folder / f"model-{len(written) + 1:05}.safetensors", shard)
            written.append(list(shard))
            size += sum(x.nbytes for x in shard.values())
        count = len(written)
        files = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        for i, name in enumerate(files if count > 1 else ["model.safetensors"]):
            (folder / f"model-{i + 1:05}.safetensors").rename(folder / name)
        if count > 1:
            places = {name: file for file, names in zip(files, written, strict=True) for name in names}
            (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=1))
    return Path(output)


def export_legacy(model: SamebitsForCausalLM, output: str | Path, overwrite: bool = False) -> Path:
    """Each sparse layer's factors as they are held, in float32 CSR."""
    layers = {name: x for name, x in model.named_modules() if isinstance(x, SparsifiedLinear)}
    if not layers:
        raise BadInput("the model has no double-sparse layer, so there are no factors to write")
    with staged_folder(output, overwrite, LEGACY) as folder:
        for name, layer in layers.items():
            write_factors(folder / short_name(name), layer.a.to_dense(), layer.b.to_dense())
    return Path(output)
