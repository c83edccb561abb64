"""A checkpoint's config: a Llama's or a close relative's, under a model type that stock transformers refuses."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, LlamaConfig

from ...sparse_ops import BadInput, formats
from ...sparse_ops.errors import about
from ..families import FAMILIES
from .layout import NEWEST, ORIGINAL_CONTEXT, check_kind, check_sizes, checked, context_limit, family, window_keys
from .storage import read_settings

WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "attention_chunk_size")
OUR_KEYS = ("format_version", "arithmetic_version", "family", "context_limit", "base_layer_types")
# These describe the source's files, or ask for an output that no kernel has.
IDLE_KEYS = {"model_type", "auto_map", "torch_dtype", "transformers_version", "_name_or_path", "transformers_weights"}
IDLE_KEYS |= {"output_attentions"}


class SamebitsConfig(LlamaConfig):
    model_type = "samebits"


def has_field(config: SamebitsConfig, name: str) -> bool:
    """Whether the family's own config has."""
    return hasattr(CONFIG_MAPPING[family(config)], name)


def versions(tensors: Collection[str] = ()) -> dict[str, int]:
    """The lowest that can read tensors of these names."""
    matrices = (
        formats.stored_names(name.removesuffix(".scales"), tensors) for name in tensors if name.endswith(".scales")
    )
    return NEWEST | {"format_version": max((formats.format_of(x).VERSION for x in matrices), default=1)}


def with_versions(config: SamebitsConfig, tensors: Collection[str]) -> SamebitsConfig:
    (config := copy.copy(config)).update(versions(tensors))
    if dict(config.rope_parameters or {}).get("rope_type") == "longrope":
        config.format_version = max(config.format_version, 2)
    return config


def parse_config(settings: dict[str, Any]) -> SamebitsConfig:
    """From the content of a config.json, ours or a Llama's."""
    check_sizes(settings)  # first, since transformers makes lists as long as the model
    kept = {key: value for key, value in settings.items() if key not in IDLE_KEYS}
    kept = versions() | kept | {"architectures": ["SamebitsForCausalLM"], "dtype": "float32"}
    try:
        config = SamebitsConfig(**copy.deepcopy(kept))
    except Exception as error:  # transformers' validators have no common base class
        raise BadInput(f"the config is not valid: {' '.join(str(error).split())}") from error
    return checked(config)


def stored_config(settings: dict[str, Any]) -> SamebitsConfig:
    check_kind(settings)
    return parse_config(settings)


def read_config(folder: Path) -> SamebitsConfig:
    settings = read_settings(folder)
    with about(folder):
        return stored_config(settings)


def parse_base_config(settings: dict[str, Any]) -> Any:
    """The config that stock transformers makes of a base model's config.json."""
    if (kind := settings.get("model_type")) == "samebits":
        raise BadInput("it is already a samebits model; give the Llama that it was made from")
    if kind not in FAMILIES:
        raise BadInput(f"the architecture '{kind}' is unsupported; the model_type must be one of {', '.join(FAMILIES)}")
    if settings.get("is_causal") is False:
        raise BadInput("the config's is_causal is false, which makes attention see ahead; only causal models work")
    check_sizes(settings)
    given = {key: value for key, value in settings.items() if key not in ("model_type", "dtype", "torch_dtype")}
    try:
        stock = AutoConfig.for_model(kind, **copy.deepcopy(given))
        stock.standardize_rope_params()  # as its rotary embedding will: only now do top-level keys count
    except Exception as error:  # transformers' validators have no common base class
        raise BadInput(f"the config is not valid: {' '.join(str(error).split())}") from error
    return stock


def from_stock(stock: Any) -> SamebitsConfig:
    """Without the keys that would make transformers' caches slide, and without any that only we may set."""
    dropped = (*WINDOW_KEYS, *OUR_KEYS, ORIGINAL_CONTEXT, "is_causal")
    settings = {key: value for key, value in stock.to_dict().items() if key not in dropped}
    (model := FAMILIES[stock.model_type](stock)).rotary()  # which refuses what it cannot compute
    if stock.model_type != "llama":  # whose config ours is
        window, layers = min((x.window for x in model.blocks if x.window), default=None), model.blocks[0].projections
        settings |= {"family": stock.model_type, "context_limit": window}
        biases = {"attention_bias": layers["self_attn.o_proj"].bias, "mlp_bias": layers["mlp.down_proj"].bias}
        settings |= {key: x for key, x in biases.items() if not hasattr(type(stock), key)}
        if window and getattr(stock, "layer_types", None):
            settings["base_layer_types"] = stock.layer_types
    return parse_config(settings)


def stock_config(config: SamebitsConfig, windowed: bool = False) -> Any:
    """The family's own config. Only if `windowed` does it have the base model's sliding window."""
    settings = {key: x for key, x in config.to_dict().items() if key not in ("model_type", *WINDOW_KEYS, *OUR_KEYS)}
    window, is_recorded = context_limit(config) if windowed else None, hasattr(config, "base_layer_types")
    if window and has_field(config, "layer_types") and config.num_hidden_layers > 1 and not is_recorded:
        raise BadInput(
            "samebits 0.1.0 did not record which blocks have the sliding window. Convert the model again, or copy "
            "the base model's layer_types into the checkpoint's config.json as base_layer_types"
        )
    given = ("layer_types",) if window and is_recorded else ()  # transformers reads a Mistral's, though it has no field
    settings |= {key: x for key, x in window_keys(config, window).items() if has_field(config, key) or key in given}
    return parse_base_config(settings | {"model_type": family(config)})
