"""What a checkpoint's config says of the model. A `config` here is any object with the keys as attributes.

transformers' config classes are in config.py, since importing them takes as long as importing torch.
"""

import warnings
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from ...sparse_ops import BadInput, Damaged, arithmetic, formats
from ...sparse_ops.model.architecture import Architecture
from ..families import FAMILIES
from ..families.parts import FULL, SLIDING
from ..versions import read_versions

NEWEST = {"format_version": max(x.VERSION for x in formats.FORMATS.values()), "arithmetic_version": arithmetic.VERSION}
ORIGINAL_CONTEXT = "original_max_position_embeddings"
WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads × head_dim", "moe_intermediate_size")
LIMITS = dict.fromkeys(WIDTHS, arithmetic.MAX_WIDTH) | {"num_hidden_layers": 1000, "vocab_size": 2**20}
CONTEXTS = ("context_limit", "longrope_context")
LIMITS |= dict.fromkeys(CONTEXTS, 2**31)


def family(config: Any) -> str:
    """The base model's type."""
    return getattr(config, "family", "llama")


def old_window(config: Any) -> int | None:
    """The window of a model that 0.1.0 converted. It is in no tensor, and so in no hash, and stays a limit."""
    return vars(config).get("context_limit")


def fixed_context(config: Any) -> int | None:
    """The one for which longrope's factors were chosen."""
    return vars(config).get("longrope_context")


def context_limit(config: Any) -> int:
    return min(x for x in (arithmetic.MAX_KEYS, old_window(config), fixed_context(config)) if x is not None)


def family_keys(config: Any, window: int | None) -> dict[str, Any]:
    """What we keep under names of our own, under those of transformers. Unless they are listed, all blocks slide."""
    kinds = getattr(config, "base_layer_types", None) or [SLIDING] * config.num_hidden_layers
    kinds = kinds if window is not None else [FULL] * config.num_hidden_layers
    keys = {"sliding_window": window, "layer_types": kinds}
    keys |= {"use_sliding_window": True, "max_window_layers": kinds.count(FULL)} if window else {}
    if (local := getattr(config, "local_rope_parameters", None)) is not None:
        keys["rope_parameters"] = {FULL: config.rope_parameters, SLIDING: local}
    return keys


def architecture(config: Any) -> Architecture:
    model = FAMILIES[family(config)](
        SimpleNamespace(**vars(config) | family_keys(config, getattr(config, "window", None)))
    )
    return replace(model, context_limit=context_limit(config))


def limit_text(config: Any) -> str:
    """The context's limit, with its cause."""
    if (limit := context_limit(config)) == old_window(config):
        return f"the model's sliding window of {limit}; to go past it, `samebits convert` this 0.1.0 checkpoint again"
    if limit == fixed_context(config):
        return f"the {limit} for which its RoPE is fixed; --max_context sets that for the original model"
    return f"the limit of {limit}"


def check_context(config: Any, tokens: int) -> None:
    if tokens > context_limit(config):
        raise BadInput(f"{tokens} tokens are more than {limit_text(config)}")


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
    if not isinstance(family(config), str) or family(config) not in FAMILIES:
        raise BadInput(f"the family '{family(config)}' is unknown; upgrade samebits")
    if odd := [key for key in CONTEXTS if type(vars(config).get(key)) not in (int, type(None))]:
        raise BadInput(f"the config's {odd[0]} is not a whole number")
    try:
        head_dim = architecture(config).head_dim
    except (AttributeError, KeyError, TypeError) as error:
        raise Damaged(f"its config.json lacks a key, or has one of the wrong type: {error}") from error
    check_sizes(vars(config) | {WIDTHS[2]: config.num_attention_heads * head_dim})
    return _without_ignored(config)


def check_kind(settings: dict[str, Any]) -> None:
    if settings.get("model_type") != "samebits":
        raise BadInput("it is not a samebits checkpoint; make one with `samebits convert`")
    read_versions(settings, NEWEST)
