"""A checkpoint's config: a Llama's or a close relative's, under a model type that stock transformers refuses."""

import copy
from typing import Any

from transformers import AutoConfig, LlamaConfig

from ..sparse_ops import BadInput, arithmetic
from ..sparse_ops.modules import Rotary
from .rope import make_rotary

FORMAT_VERSION = 1
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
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


def check_context(config: SamebitsConfig, tokens: int) -> None:
    if tokens > arithmetic.MAX_KEYS:
        raise BadInput(f"{tokens} tokens are more than the limit of {arithmetic.MAX_KEYS}")
    if (limit := context_limit(config)) is not None and tokens > limit:
        raise BadInput(f"{tokens} tokens are more than the model's sliding window of {limit}, which is unsupported")


def versions() -> dict[str, int]:
    return {"format_version": FORMAT_VERSION, "arithmetic_version": arithmetic.VERSION}


def _check_sizes(settings: dict[str, Any]) -> None:
    for key, most in LIMITS.items():
        if type(size := settings.get(key)) is int and not 0 < size <= most:
            raise BadInput(f"the config's {key} is {size}; it must be 1 to {most}")


def parse_config(settings: dict[str, Any]) -> SamebitsConfig:
    """From the content of a config.json, ours or a Llama's."""
    _check_sizes(settings)  # first, since transformers makes lists as long as the model
    dropped = ("model_type", "auto_map", "torch_dtype", "transformers_version", "_name_or_path")
    kept = {key: value for key, value in settings.items() if key not in dropped}
    kept = versions() | kept | {"architectures": ["SamebitsForCausalLM"], "dtype": "float32"}
    try:
        config = SamebitsConfig(**copy.deepcopy(kept))
    except Exception as error:  # transformers' validators have no common base class
        raise BadInput(f"the config is not valid: {' '.join(str(error).split())}") from error
    if family(config) not in FAMILIES:
        raise BadInput(f"the family '{family(config)}' is unknown; upgrade samebits")
    if config.hidden_act not in ("silu", "swish"):
        raise BadInput(f"the activation '{config.hidden_act}' is unsupported; only SiLU works")
    head_dim, kv_heads = head_shape(config)
    if head_dim % 2 or not 0 < head_dim <= arithmetic.MAX_HEAD_DIM:
        raise BadInput(
            f"a head size of {head_dim} is unsupported; it must be even and at most {arithmetic.MAX_HEAD_DIM}"
        )
    if kv_heads < 1 or config.num_attention_heads % kv_heads:
        raise BadInput(f"{config.num_attention_heads} heads cannot share {kv_heads} key heads evenly")
    _check_sizes(vars(config) | {"num_attention_heads × head_dim": config.num_attention_heads * head_dim})
    return config


def _as_llama(kind: str, settings: dict[str, Any]) -> dict[str, Any]:
    """With the family's own defaults filled in, and without the keys that would make transformers' caches slide."""
    try:
        given = {key: value for key, value in settings.items() if key != "model_type"}
        full = AutoConfig.for_model(kind, **copy.deepcopy(given)).to_dict()
    except Exception as error:  # transformers' validators have no common base class
        raise BadInput(f"the config is not valid: {' '.join(str(error).split())}") from error
    slides = kind == "mistral" or "sliding_attention" in full["layer_types"]
    return {key: value for key, value in full.items() if key not in WINDOW_KEYS} | {
        "family": kind,
        "context_limit": full["sliding_window"] if slides else None,
        "attention_bias": kind == "qwen3" and full["attention_bias"],
        "mlp_bias": False,
    }


def from_base_settings(settings: dict[str, Any]) -> SamebitsConfig:
    if (kind := settings.get("model_type")) == "samebits":
        raise BadInput("it is already a samebits model; give the Llama that it was made from")
    if kind not in FAMILIES:
        raise BadInput(f"the architecture '{kind}' is unsupported; the model_type must be one of {', '.join(FAMILIES)}")
    if settings.get("quantization_config"):
        raise BadInput("a quantised base model is unsupported; give one with floating-point weights")
    _check_sizes(settings)
    settings = settings | versions()
    config = parse_config(settings if kind == "llama" else _as_llama(kind, settings))
    rotary(config)
    return config


def stock_config(config: SamebitsConfig) -> Any:
    """The family's own config, without a sliding window."""
    settings = {key: value for key, value in config.to_dict().items() if key != "model_type"}
    return AutoConfig.for_model(family(config), **settings | {"sliding_window": None})


def head_shape(config: SamebitsConfig) -> tuple[int, int]:
    """The size of a head, and the number of key heads."""
    return config.head_dim or 0, config.num_key_value_heads or 0


def rotary(config: SamebitsConfig) -> Rotary:
    return make_rotary(dict(config.rope_parameters or {}), head_shape(config)[0], config.max_position_embeddings)


def block_shapes(config: SamebitsConfig) -> dict[str, tuple[int, int]]:
    """m and n for each linear layer of a block."""
    head_dim, kv_heads = head_shape(config)
    hidden, inner, queries = config.hidden_size, config.intermediate_size, config.num_attention_heads * head_dim
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (kv_heads * head_dim, hidden),
        "self_attn.v_proj": (kv_heads * head_dim, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }


def linear_shapes(config: SamebitsConfig) -> dict[str, tuple[int, int]]:
    """The same for the whole model, by module name."""
    shapes = block_shapes(config).items()
    return {f"model.layers.{i}.{name}": shape for i in range(config.num_hidden_layers) for name, shape in shapes}


def head_norms(config: SamebitsConfig) -> tuple[str, ...]:
    """The norms of a block that work on each head."""
    return ("self_attn.q_norm", "self_attn.k_norm") if family(config) == "qwen3" else ()


def norm_widths(config: SamebitsConfig) -> dict[str, int]:
    block = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), config.hidden_size)
    block |= dict.fromkeys(head_norms(config), head_shape(config)[0])
    widths = {f"model.layers.{i}.{name}": x for i in range(config.num_hidden_layers) for name, x in block.items()}
    return widths | {"model.norm": config.hidden_size}


def has_bias(config: SamebitsConfig, layer: str) -> bool:
    if family(config) == "qwen2":
        return layer.endswith(("q_proj", "k_proj", "v_proj"))
    return config.attention_bias if ".self_attn." in layer else config.mlp_bias and ".mlp." in layer
