"""A checkpoint's config: a Llama's or a close relative's, under a model type that stock transformers refuses."""

import copy
import warnings
from typing import Any

from transformers import AutoConfig, LlamaConfig

from ..sparse_ops import BadInput, arithmetic
from ..sparse_ops.modules import Rotary
from .names import QUANTISED
from .rope import make_rotary

FORMAT_VERSION = 1
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "attention_chunk_size")
OUR_KEYS = ("format_version", "arithmetic_version", "family", "context_limit", "base_layer_types")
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


def _family_settings(stock: Any) -> dict[str, Any]:
    """What sets a Mistral or a Qwen apart from a Llama."""
    kinds = getattr(stock, "layer_types", None)
    slides = stock.model_type == "mistral" or "sliding_attention" in (kinds or ())
    window = stock.sliding_window if slides else None
    return ({"base_layer_types": kinds} if window and kinds else {}) | {
        "family": stock.model_type,
        "context_limit": window,
        "attention_bias": stock.model_type == "qwen3" and stock.attention_bias,
        "mlp_bias": False,
    }


def from_base_settings(given: dict[str, Any]) -> SamebitsConfig:
    """Without the keys that would make transformers' caches slide, and without any that only we may set."""
    stock, dropped = parse_base_config(given), (*WINDOW_KEYS, *OUR_KEYS, ORIGINAL_CONTEXT, "is_causal")
    settings = {key: value for key, value in stock.to_dict().items() if key not in dropped}
    config = parse_config(settings | ({} if stock.model_type == "llama" else _family_settings(stock)))
    rotary(config)
    return config


def stock_config(config: SamebitsConfig, windowed: bool = False) -> Any:
    """The family's own config. Only if `windowed` does it have the base model's sliding window."""
    settings = {key: x for key, x in config.to_dict().items() if key not in ("model_type", *WINDOW_KEYS, *OUR_KEYS)}
    window, kinds = context_limit(config) if windowed else None, getattr(config, "base_layer_types", None)
    if family(config) != "llama":
        settings["sliding_window"] = window
    if window and family(config) != "mistral":
        if kinds is None and config.num_hidden_layers > 1:
            raise BadInput(
                "samebits 0.1.0 did not record which blocks have the sliding window. Convert the model again, or copy "
                "the base model's layer_types into the checkpoint's config.json as base_layer_types"
            )
        kinds = kinds or ["sliding_attention"]
        settings |= {"use_sliding_window": True, "max_window_layers": kinds.count("full_attention")}
    kept = {"layer_types": kinds} if window and kinds else {}
    return parse_base_config(settings | kept | {"model_type": family(config)})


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


def tensor_shapes(config: SamebitsConfig) -> dict[str, tuple[int, ...]]:
    """Of every tensor of the dense model, by name."""
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (width,) for name, width in norm_widths(config).items()}
    for name in ("model.embed_tokens", "lm_head"):
        shapes[f"{name}.weight"] = (config.vocab_size, config.hidden_size)
    for name, (m, n) in linear_shapes(config).items():
        shapes |= {f"{name}.weight": (m, n)} | ({f"{name}.bias": (m,)} if has_bias(config, name) else {})
    return shapes
