"""What a checkpoint's config says of the model. A `config` here is any object with the keys as attributes.

transformers' config classes are in config.py, since importing them takes as long as importing torch.
"""

import warnings
from types import SimpleNamespace
from typing import Any

from ...sparse_ops import BadInput, arithmetic, formats
from ...sparse_ops.model.architecture import Architecture
from ..families import FAMILIES
from ..versions import read_versions

NEWEST = {"format_version": max(x.VERSION for x in formats.FORMATS.values()), "arithmetic_version": arithmetic.VERSION}
ORIGINAL_CONTEXT = "original_max_position_embeddings"
WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads × head_dim")
LIMITS = dict.fromkeys(WIDTHS, arithmetic.MAX_WIDTH) | {"num_hidden_layers": 1000, "vocab_size": 2**20}


def family(config: Any) -> str:
    """The base model's type."""
    return getattr(config, "family", "llama")


def context_limit(config: Any) -> int | None:
    """The base model's sliding window. No kernel has one, and up to that length it hides nothing."""
    return getattr(config, "context_limit", None)


def window_keys(config: Any, window: int | None) -> dict[str, Any]:
    """Under the names that transformers' configs use. Where 0.1.0 did not record which blocks slide, all do."""
    kinds = getattr(config, "base_layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    kinds = kinds if window else ["full_attention"] * config.num_hidden_layers
    sliding = {"use_sliding_window": True, "max_window_layers": kinds.count("full_attention")} if window else {}
    return {"sliding_window": window, "layer_types": kinds} | sliding


def architecture(config: Any) -> Architecture:
    return FAMILIES[family(config)](SimpleNamespace(**vars(config) | window_keys(config, context_limit(config))))


def check_context(config: Any, tokens: int) -> None:
    if tokens > arithmetic.MAX_KEYS:
        raise BadInput(f"{tokens} tokens are more than the limit of {arithmetic.MAX_KEYS}")
    if (limit := context_limit(config)) is not None and tokens > limit:
        raise BadInput(f"{tokens} tokens are more than the model's sliding window of {limit}, which is unsupported")


def check_sizes(settings: dict[str, Any]) -> None:
    for key, most in LIMITS.items():
        if type(size := settings.get(key)) is int and not 0 < size <= most:
            raise BadInput(f"the config's {key} is {size}; it must be 1 to {most}")


def _without_ignored(config: Any) -> Any:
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


def checked(config: Any) -> Any:
    if family(config) not in FAMILIES:
        raise BadInput(f"the family '{family(config)}' is unknown; upgrade samebits")
    check_sizes(vars(config) | {WIDTHS[2]: config.num_attention_heads * architecture(config).head_dim})
    return _without_ignored(config)


def check_kind(settings: dict[str, Any]) -> None:
    if settings.get("model_type") != "samebits":
        raise BadInput("it is not a samebits checkpoint; make one with `samebits convert`")
    read_versions(settings, NEWEST)
