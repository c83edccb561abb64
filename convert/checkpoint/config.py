"""A checkpoint's config: a Llama's or a close relative's, under a model type that stock transformers refuses."""

import copy
import warnings
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, LlamaConfig

from ...sparse_ops import BadInput, arithmetic, formats
from ...sparse_ops.model.architecture import Architecture
from ..families import FAMILIES

NEWEST = {"format_version": max(x.VERSION for x in formats.FORMATS.values()), "arithmetic_version": arithmetic.VERSION}
QUANTISED = "a quantised base model is unsupported; give one with floating-point weights"
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "attention_chunk_size")
OUR_KEYS = ("format_version", "arithmetic_version", "family", "context_limit", "base_layer_types")
# These describe the source's files, or ask for an output that no kernel has.
IDLE_KEYS = {"model_type", "auto_map", "torch_dtype", "transformers_version", "_name_or_path", "transformers_weights"}
IDLE_KEYS |= {"output_attentions"}
ORIGINAL_CONTEXT = "original_max_position_embeddings"
WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads × head_dim")
LIMITS = dict.fromkeys(WIDTHS, arithmetic.MAX_WIDTH) | {"num_hidden_layers": 1000, "vocab_size": 2**20}


class SamebitsConfig(LlamaConfig):
    model_type = "samebits"


def family(config: SamebitsConfig) -> str:
    """The base model's type."""
    return getattr(config, "family", "llama")


def context_limit(config: SamebitsConfig) -> int | None:
    """The base model's sliding window. No kernel has one, and up to that length it hides nothing."""
    return getattr(config, "context_limit", None)


def has_field(config: SamebitsConfig, name: str) -> bool:
    """Whether the family's own config has."""
    return hasattr(CONFIG_MAPPING[family(config)], name)


def _windows(config: SamebitsConfig, window: int | None) -> dict[str, Any]:
    """Under the names that transformers' configs use. Where 0.1.0 did not record which blocks slide, all do."""
    kinds = getattr(config, "base_layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    kinds = kinds if window else ["full_attention"] * config.num_hidden_layers
    sliding = {"use_sliding_window": True, "max_window_layers": kinds.count("full_attention")} if window else {}
    return {"sliding_window": window, "layer_types": kinds} | sliding


def architecture(config: SamebitsConfig) -> Architecture:
    return FAMILIES[family(config)](SimpleNamespace(**config.to_dict() | _windows(config, context_limit(config))))


def check_context(config: SamebitsConfig, tokens: int) -> None:
    if tokens > arithmetic.MAX_KEYS:
        raise BadInput(f"{tokens} tokens are more than the limit of {arithmetic.MAX_KEYS}")
    if (limit := context_limit(config)) is not None and tokens > limit:
        raise BadInput(f"{tokens} tokens are more than the model's sliding window of {limit}, which is unsupported")


def versions(tensors: Collection[str] = ()) -> dict[str, int]:
    """The lowest that can read tensors of these names."""
    matrices = (
        formats.stored_names(name.removesuffix(".scales"), tensors) for name in tensors if name.endswith(".scales")
    )
    return NEWEST | {"format_version": max((formats.format_of(x).VERSION for x in matrices), default=1)}


def with_versions(config: SamebitsConfig, tensors: Collection[str]) -> SamebitsConfig:
    (config := copy.copy(config)).update(versions(tensors))
    return config


def _check_sizes(settings: dict[str, Any]) -> None:
    for key, most in LIMITS.items():
        if type(size := settings.get(key)) is int and not 0 < size <= most:
            raise BadInput(f"the config's {key} is {size}; it must be 1 to {most}")


def _without_ignored(config: SamebitsConfig) -> SamebitsConfig:
    """Release 0.1.0 stored two settings without applying them. Its checkpoints compute what they did then."""
    causal, original = vars(config).pop("is_causal", True), vars(config).pop(ORIGINAL_CONTEXT, None)
    applied: Any = dict(config.rope_parameters or {}).get(ORIGINAL_CONTEXT, original)
    if ignored := "is_causal" if not causal else ORIGINAL_CONTEXT if original not in (None, applied) else None:
        warnings.warn(
            f"this checkpoint's config has a top-level {ignored}, which samebits 0.1.0 ignored, "
            "so it is not the model that it was made from; convert that again",
            stacklevel=2,
        )
    return config


def parse_config(settings: dict[str, Any]) -> SamebitsConfig:
    """From the content of a config.json, ours or a Llama's."""
    _check_sizes(settings)  # first, since transformers makes lists as long as the model
    kept = {key: value for key, value in settings.items() if key not in IDLE_KEYS}
    kept = versions() | kept | {"architectures": ["SamebitsForCausalLM"], "dtype": "float32"}
    try:
        config = SamebitsConfig(**copy.deepcopy(kept))
    except Exception as error:  # transformers' validators have no common base class
        raise BadInput(f"the config is not valid: {' '.join(str(error).split())}") from error
    if family(config) not in FAMILIES:
        raise BadInput(f"the family '{family(config)}' is unknown; upgrade samebits")
    _check_sizes(vars(config) | {WIDTHS[2]: config.num_attention_heads * architecture(config).head_dim})
    return _without_ignored(config)


def parse_base_config(settings: dict[str, Any]) -> Any:
    """The config that stock transformers makes of a base model's config.json."""
    if (kind := settings.get("model_type")) == "samebits":
        raise BadInput("it is already a samebits model; give the Llama that it was made from")
    if kind not in FAMILIES:
        raise BadInput(f"the architecture '{kind}' is unsupported; the model_type must be one of {', '.join(FAMILIES)}")
    if settings.get("quantization_config"):
        raise BadInput(QUANTISED)
    if settings.get("is_causal") is False:
        raise BadInput("the config's is_causal is false, which makes attention see ahead; only causal models work")
    _check_sizes(settings)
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
    settings |= {key: x for key, x in _windows(config, window).items() if has_field(config, key) or key in given}
    return parse_base_config(settings | {"model_type": family(config)})
