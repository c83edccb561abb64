"""A GGUF file's settings as a config.json's."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ....sparse_ops import BadInput
from .families import FAMILIES, PATTERNS
from .files import Stored
from .tensors import read_floats

REQUIRED = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}
# Other keys may be there with the value that changes nothing.
IDLE = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True, "rope.scaling.attn_factor": 1}
IDLE |= {"attention.sliding_window": 0}
DESCRIPTIVE = ("rope.scaling.finetuned",)
FACTORS = "rope_freqs.weight"
LONGROPE = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


def as_typed(value: Any) -> Any:
    """A float32 with its fewest digits, as the config that it came from had it."""
    return float(str(np.float32(value))) if isinstance(value, float) else value


def _numbers(tensor: Stored) -> list[float]:
    return list(map(as_typed, read_floats(tensor).flatten().tolist()))


def _rope(given: dict[str, Any], tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """Takes its keys out of `given`."""
    rope = {"rope_type": "default", "rope_theta": given.pop("rope.freq_base", 10000.0)}
    kind, older = given.pop("rope.scaling.type", "linear"), given.pop("rope.scale_linear", 0)
    factor = given.pop("rope.scaling.factor", older) or 1
    yarn = {ours: given.pop(f"rope.scaling.{key}") for key, ours in YARN.items() if f"rope.scaling.{key}" in given}
    if all(name in tensors for name in LONGROPE.values()) and kind in ("linear", "longrope") and factor == 1:
        lists = {key: _numbers(tensors[name]) for key, name in LONGROPE.items()}
        return (
            rope
            | yarn
            | lists
            | {"rope_type": "longrope", "attention_factor": given.pop("rope.scaling.attn_factor", 1.0)}
        )
    if kind not in ("none", "linear", "yarn"):
        raise BadInput(f"RoPE scaling '{kind}' is unsupported")
    if kind != "none" and factor != 1:
        rope |= {"rope_type": kind, "factor": factor} | (yarn if kind == "yarn" else {})
    if FACTORS not in tensors:
        return rope
    if rope["rope_type"] != "default":
        raise BadInput(f"it has both {FACTORS} and RoPE scaling '{kind}', which no transformers config can express")
    divisors = _numbers(tensors[FACTORS])
    # transformers' only RoPE with a divisor for each frequency. With both lists alike, the length changes nothing.
    return rope | {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": 1.0,
    }


def config_settings(header: Mapping[str, Any], tensors: Mapping[str, Stored]) -> dict[str, Any]:
    if header.get("general.type", "model") != "model":
        raise BadInput(f"its type is '{header['general.type']}', not a model")
    if (family := header.get("general.architecture")) not in FAMILIES:
        raise BadInput(f"the architecture '{family}' is unsupported; it must be one of {', '.join(FAMILIES)}")
    given = {key.removeprefix(f"{family}."): as_typed(x) for key, x in header.items() if key.startswith(f"{family}.")}
    single = {key: x for key, x in given.items() if not (key in PATTERNS and isinstance(x, list))}
    if odd := [key for key, x in single.items() if not isinstance(x, str if key.endswith(".type") else int | float)]:
        raise BadInput(
            f"its {family}.{odd[0]} is {str(given[odd[0]])[:40]!r}; it must be one number, or for a type one word"
        )
    if missing := [key for key in REQUIRED if given.get(key, 0) <= 0]:
        raise BadInput(f"its {family}.{missing[0]} is missing, or is not a positive number")
    if "token_embd.weight" not in tensors:
        raise BadInput("it has no tensor token_embd.weight")

    settings: dict[str, Any] = {ours: given.pop(key) for key, ours in REQUIRED.items()}
    heads, rows = settings["num_attention_heads"], tensors["token_embd.weight"].shape[0]
    head_dim = given.pop("attention.key_length", settings["hidden_size"] // heads)
    settings |= {"num_key_value_heads": given.pop("attention.head_count_kv", heads), "head_dim": head_dim}
    settings |= {"vocab_size": rows, "tie_word_embeddings": "output.weight" not in tensors}
    settings["rope_parameters"] = _rope(given, tensors)
    if family not in ("qwen2", "phi3"):
        settings["attention_bias"] = any(re.fullmatch(r".*\.attn_(q|k|v|output)\.bias", name) for name in tensors)
    if FAMILIES[family].is_llama:
        settings["mlp_bias"] = any(re.fullmatch(r".*\.ffn_(gate|up|down)\.bias", name) for name in tensors)
    try:
        settings |= FAMILIES[family].settings(given, settings)
    except KeyError as error:
        raise BadInput(f"its {family}.{error.args[0]} is missing") from error
    idle = IDLE | {"attention.value_length": head_dim, "rope.dimension_count": head_dim, "vocab_size": rows}
    if odd := [key for key, x in given.items() if key not in DESCRIPTIVE and idle.get(key) != x]:
        raise BadInput(f"its setting {family}.{odd[0]} = {given[odd[0]]} is unsupported")
    return settings
