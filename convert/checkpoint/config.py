"""A checkpoint's config: its family's, in a Llama's class and under a model type that stock transformers refuses."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, LlamaConfig

from ...sparse_ops import BadInput, formats
from ...sparse_ops.errors import about
from ..families import FAMILIES
from ..families.parts import FULL, SLIDING
from .layout import NEWEST, ORIGINAL_CONTEXT, check_kind, check_sizes, checked, family, family_keys, old_window
from .longrope import with_fixed_rope
from .storage import read_settings

WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "attention_chunk_size")
OUR_KEYS = {"format_version", "arithmetic_version", "family", "context_limit", "window", "base_layer_types"}
OUR_KEYS |= {"local_rope_parameters"}
FIRST_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # those of format 1
# These describe the source's files, or ask for an output that no kernel has.
IDLE_KEYS = {"model_type", "auto_map", "torch_dtype", "transformers_version", "_name_or_path", "transformers_weights"}
IDLE_KEYS |= {"output_attentions", "output_router_logits"}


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
    is_new = family(config) not in FIRST_FAMILIES or any(name.endswith((".window", ".curve")) for name in tensors)
    if is_new or dict(config.rope_parameters or {}).get("rope_type") == "longrope":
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


def _text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Of a multimodal Gemma 3, whose end tokens and tying are outside its text_config."""
    if not isinstance(text := settings.get("text_config"), dict):
        raise BadInput("the config of the type gemma3 has no text_config")
    keys = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")
    return text | {key: settings[key] for key in keys if settings.get(key) is not None} | {"model_type": "gemma3_text"}


def parse_base_config(settings: dict[str, Any]) -> Any:
    """The config that stock transformers makes of a base model's config.json."""
    if (kind := settings.get("model_type")) == "samebits":
        raise BadInput("it is already a samebits model; give the model that it was made from")
    if kind == "gemma3":
        return parse_base_config(_text_settings(settings))
    kind = "ministral" if kind == "mistral" and settings.get("layer_types") else kind  # as AutoConfig reads it
    if not isinstance(kind, str) or kind not in FAMILIES:
        listed = settings.get("layer_types") if isinstance(settings.get("layer_types"), list) else []
        layers = next((f", with its layers of the type '{x}'," for x in listed if x not in (FULL, SLIDING)), "")  # type: ignore[union-attr]
        known = ", ".join(sorted([*FAMILIES, "gemma3"]))
        raise BadInput(f"the architecture '{kind}'{layers} is unsupported; the model_type must be one of {known}")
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


def from_stock(given: Any) -> SamebitsConfig:
    """Without the keys that would make transformers' caches slide, and without any that only we may set."""
    stock, dropped = with_fixed_rope(given, None), (*WINDOW_KEYS, *OUR_KEYS, ORIGINAL_CONTEXT, "is_causal")
    settings = {key: value for key, value in stock.to_dict().items() if key not in dropped}
    (model := FAMILIES[stock.model_type](stock)).rotaries()  # which refuses what it cannot compute
    if stock.model_type != "llama":  # whose config ours is
        layers = model.blocks[0].projections
        settings |= {"family": stock.model_type, "head_dim": model.head_dim}
        biases = {"attention_bias": "self_attn.o_proj", "mlp_bias": "mlp.down_proj"}
        settings |= {key: x in layers and layers[x].bias for key, x in biases.items() if not hasattr(type(stock), key)}
    if any(model.windows):
        settings |= {"window": stock.sliding_window}
        settings |= {"base_layer_types": stock.layer_types} if hasattr(type(stock), "layer_types") else {}
    if FULL in (ropes := stock.rope_parameters):
        settings |= {"rope_parameters": ropes[FULL], "local_rope_parameters": ropes[SLIDING]}
    return parse_config(settings)


def stock_config(config: SamebitsConfig, needs_windows: bool = True) -> Any:
    """The family's own config. Unless it `needs_windows`, one that cannot be placed in its blocks is left out."""
    settings = {key: x for key, x in config.to_dict().items() if key not in ("model_type", *WINDOW_KEYS, *OUR_KEYS)}
    window, is_recorded = getattr(config, "window", old_window(config)), hasattr(config, "base_layer_types")
    if window and has_field(config, "layer_types") and config.num_hidden_layers > 1 and not is_recorded:
        if needs_windows:
            raise BadInput(
                "samebits 0.1.0 did not record which blocks have the sliding window. Convert the base model again, or "
                "copy its layer_types into the checkpoint's config.json as base_layer_types"
            )
        window = None
    given = ("rope_parameters", *["layer_types"] * bool(window and is_recorded))  # a Mistral has no such field
    settings |= {key: x for key, x in family_keys(config, window).items() if has_field(config, key) or key in given}
    if not has_field(config, "hidden_act"):  # which a Llama's class has added
        del settings["hidden_act"]
    if has_field(config, ORIGINAL_CONTEXT):
        settings[ORIGINAL_CONTEXT] = settings["rope_parameters"].get(ORIGINAL_CONTEXT, config.max_position_embeddings)
    return parse_base_config(settings | {"model_type": family(config)})
