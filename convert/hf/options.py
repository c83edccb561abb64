"""The options of `from_pretrained` and `save_pretrained`. Each is used, holds already, or is refused."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig
from transformers.utils.hub import convert_file_size_to_int

from ...sparse_ops import BadInput
from ...sparse_ops.devices import find_device
from ...sparse_ops.parallel.ranks import Ranks, join_ranks
from .. import hub
from ..checkpoint import storage
from ..checkpoint.config import SamebitsConfig, from_stock, parse_base_config, stored_config
from .inputs import NO_ATTENTIONS

HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
# Whatever their value, these ask for nothing that would be otherwise: no code is run, nothing is offloaded,
# and a tensor of another size is refused.
MET_ON_LOADING = (
    "trust_remote_code",
    "weights_only",
    "ignore_mismatched_sizes",
    "low_cpu_mem_usage",
    "disable_mmap",
    "offload_folder",
    "offload_buffers",
    "offload_state_dict",
)
MET_ON_SAVING = ("save_peft_format", "save_original_format", "token")
# transformers' ways to compute the same attention. Ours takes the place of each.
ATTENTIONS = (None, "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")


def warn_unless_float32(dtype: Any) -> None:
    if dtype not in (None, "auto", "float32", torch.float32):
        warnings.warn(f"a samebits model stays in float32: {dtype} would change its bits", stacklevel=3)


def _refuse_others(method: str, options: dict[str, Any], met: tuple[str, ...], safetensors: str) -> None:
    """An option that is None or False asks for nothing. One that starts with _ is transformers' note to itself."""
    if options.get(safetensors) is False:
        raise BadInput(f"{method} cannot take {safetensors}=False: a checkpoint's shards are safetensors files")
    for name, value in options.items():
        if value is not None and value is not False and name not in (*met, safetensors) and name[0] != "_":
            raise BadInput(f"{method} of a samebits model does not take '{name}'")


def take_device(options: dict[str, Any]) -> torch.device:
    device_map = options.pop("device_map", None)
    if isinstance(device_map, dict):
        devices = {find_device(device) for device in device_map.values()}
        if len(devices) != 1:
            raise BadInput(
                "a samebits model takes one device; to use several, load with tensor_parallel under torchrun"
            )
        return devices.pop()
    if device_map == "auto":
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    return find_device("cpu" if device_map is None else device_map)


def take_ranks(options: dict[str, Any]) -> Ranks:
    plan, size = options.pop("tp_plan", None), options.pop("tp_size", None)
    if plan not in (None, "auto"):
        raise BadInput("tp_plan must be 'auto': a samebits model splits every matrix by rows")
    ranks = join_ranks() if plan or size else Ranks()
    if size not in (None, ranks.size):
        raise BadInput(f"tp_size is {size}, but there are {ranks.size} processes; start as many with torchrun")
    return ranks


def check_attention(name: Any) -> None:
    if name not in ATTENTIONS:
        raise BadInput(f"attn_implementation is '{name}', but a samebits model has only its own attention")


def _as_ours(settings: dict[str, Any]) -> SamebitsConfig:
    is_ours = settings.get("model_type") == SamebitsConfig.model_type
    return stored_config(settings) if is_ours else from_stock(parse_base_config(settings))


def take_configs(
    options: dict[str, Any], config: SamebitsConfig, generation: GenerationConfig | None
) -> tuple[SamebitsConfig, GenerationConfig | None]:
    """The stored ones or the caller's, changed by the options that name a field of the config."""
    given = options.pop("config", None)
    if options.get("output_attentions") or getattr(given, "output_attentions", False):
        raise BadInput(NO_ATTENTIONS)
    check_attention(options.pop("attn_implementation", getattr(given, "_attn_implementation", None)))
    if isinstance(given, str | Path):
        path = Path(given).expanduser()
        config = _as_ours(
            hub.read_json(path if path.is_file() else hub.resolve(given, ["config.json"]) / "config.json")
        )
    elif isinstance(given, PreTrainedConfig):
        config = _as_ours(given.to_dict())
    elif given is not None:
        raise BadInput(f"config is a {type(given).__name__}; it must be a transformers config, or its folder")
    for name in [name for name in options if name[0] != "_" and hasattr(config, name)]:
        value = options.pop(name)
        try:
            setattr(config, name, value)
        except Exception as error:  # transformers' validators have no common base class
            raise BadInput(f"{name} is not valid: {' '.join(str(error).split())}") from error
        if hasattr(generation, name):
            setattr(generation, name, value)
    return _as_ours(config.to_dict()), copy.deepcopy(options.pop("generation_config", None)) or generation


def finish_loading(options: dict[str, Any]) -> None:
    """Refuses what the functions above have left."""
    if options.get("quantization_config") is not None:
        raise BadInput("a samebits model cannot be quantised again; convert with --bits 8 instead")
    if "_adapter_model_path" in (options.pop("adapter_kwargs", None) or {}):
        raise BadInput("a samebits model takes no adapter; merge it into the base model, and convert that")
    _refuse_others("from_pretrained", options, MET_ON_LOADING, "use_safetensors")


def check_saving(options: dict[str, Any], model_bytes: int) -> None:
    size = options.pop("max_shard_size", None)
    if size is not None and convert_file_size_to_int(size) < min(model_bytes, storage.SHARD_BYTES):
        raise BadInput(f"max_shard_size is {size}, but a checkpoint's shards hold up to {storage.SHARD_BYTES} bytes")
    _refuse_others("save_pretrained", options, MET_ON_SAVING, "safe_serialization")
