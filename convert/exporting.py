"""Ways out of samebits: a plain dense model, or the factors as `a` and `b` files."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..sparse_ops import BadInput, SparsifiedLinear
from ..sparse_ops.model.architecture import STACKS
from ..sparse_ops.model.decoder import Attention
from ..sparse_ops.model.modules import Embedding, Linear, RMSNorm
from . import hub
from .checkpoint import storage
from .checkpoint.config import stock_config
from .checkpoint.longrope import implied_amplitude
from .hf import SamebitsForCausalLM
from .sources.experts import as_saved, expert_name
from .sources.factor_files import short_name, write_factors
from .staging import reading, staged_folder
from .staging.kinds import INDEX, LEGACY, STOCK_MODEL


def _dense_weights(model: SamebitsForCausalLM, dtype: torch.dtype) -> Iterator[dict[str, Tensor]]:
    layout, waiting = model.model.architecture, dict[str, Tensor]()
    for name, module in model.named_modules():
        if isinstance(module, Embedding):
            weights = {"weight": module.matrix.to_dense()}
        elif isinstance(module, RMSNorm):
            weights = {"weight": module.weight.detach() - layout.norm_offset}
        elif isinstance(module, Linear) and not (name == "lm_head" and model.config.tie_word_embeddings):
            weights = {"weight": module.to_dense()} | ({} if module.bias is None else {"bias": module.bias})
        elif isinstance(module, Attention) and module.sinks is not None:
            weights = {"sinks": module.sinks}
        else:
            continue
        waiting |= {f"{name}.{key}": x.to(dtype) for key, x in weights.items()}
        if not all(x.isfinite().all() for x in waiting.values()):
            raise BadInput(f"{short_name(name)}: its values are too large for {dtype}")
        if not name.endswith(STACKS[0]):  # which may be saved in one tensor with the next
            yield dict(as_saved(waiting, layout))
            waiting = {}


def _older_keys(ours: Any, stock: Any) -> dict[str, Any]:
    """transformers 4 and other tools read only these, and would take their defaults."""
    rope = ours.rope_parameters
    older = {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope["rope_type"] == "default" else rope}
    older |= {"partial_rotary_factor": rope["partial_rotary_factor"]} if "partial_rotary_factor" in rope else {}
    if stock.model_type == "phi3" and rope["rope_type"] == "longrope":  # for which any other key is refused
        implied = implied_amplitude(rope | {"factor": None}, stock.max_position_embeddings)
        if math.isclose(rope["attention_factor"], implied, rel_tol=1e-6):
            older["rope_scaling"] = {"type": "longrope"} | {key: rope[key] for key in ("short_factor", "long_factor")}
    older |= {"num_experts": stock.num_experts} if stock.model_type == "qwen3_moe" else {}
    if local := getattr(ours, "local_rope_parameters", None):
        older["rope_local_base_freq"] = local["rope_theta"]
    return older


def stock_settings(model: SamebitsForCausalLM, dtype: torch.dtype, needs_windows: bool = True) -> dict[str, Any]:
    config = stock_config(model.config, needs_windows)
    config.architectures, config.dtype = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]], dtype
    return json.loads(config.to_json_string()) | _older_keys(model.config, config)


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """So that transformers 4, and the tokenizers library alone, give the same ids as 5 does.

    4's classes for each family rebuild parts of tokenizer.json from settings that 5 no longer writes. Its plain class
    takes the file as it is.
    """
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_padding()  # which the last call left there
        backend.no_truncation()
    tokenizer.save_pretrained(folder)
    settings = hub.read_json(path := folder / "tokenizer_config.json")
    if backend:
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
        settings |= {side: getattr(tokenizer, side) for side in ("padding_side", "truncation_side")}
        settings["add_prefix_space"] = getattr(backend.pre_tokenizer, "add_prefix_space", False)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    path.write_text(json.dumps(settings, indent=2), "utf-8")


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
        (folder / "config.json").write_text(json.dumps(stock_settings(model, dtype), indent=2), "utf-8")
        model.generation_config.to_json_file(folder / "generation_config.json")
        if tokenizer_from and (tokenizer := hub.read_tokenizer(tokenizer_from)) is not None:
            save_tokenizer(tokenizer, folder)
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
            for expert, (a, b) in enumerate(
                zip(*(x.to_dense().chunk(layer.experts) for x in (layer.a, layer.b)), strict=True)
            ):
                own = expert_name(name, expert) if name in model.model.architecture.stacks else name
                write_factors(folder / short_name(own), a, b)
    return Path(output)
