"""What is particular to each of llama.cpp's architectures. What a file leaves out is as llama.cpp takes it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ....sparse_ops import BadInput
from ...checkpoint.layout import ORIGINAL_CONTEXT
from ...families.parts import FULL, SLIDING

Keys = dict[str, Any]
WINDOW, WINDOWS, ROPES = "attention.sliding_window", "attention.sliding_window_pattern", "attention.rope_pattern"
PATTERNS = (WINDOWS, ROPES)  # these may be lists, with an entry for each block


def _pattern(given: Keys, key: str, period: int, common: Keys) -> list[bool]:
    """Unless it is a list, it is false for each period's last block."""
    found, blocks = given.pop(key, period), min(common["num_hidden_layers"], 2**16)
    if isinstance(found, list) and len(found) != blocks:
        raise BadInput(f"its {key} has {len(found)} entries, for {blocks} blocks")
    return (
        list(map(bool, found))
        if isinstance(found, list)
        else [not found or (i + 1) % found != 0 for i in range(blocks)]
    )


def _windows(given: Keys, common: Keys, period: int, default: int = 0) -> Keys:
    window, slides = given.pop(WINDOW, default), _pattern(given, WINDOWS, period, common)
    return {"layer_types": [SLIDING if x and window else FULL for x in slides]} | (
        {"sliding_window": window} if window else {}
    )


def _experts(given: Keys) -> Keys:
    return {"num_local_experts": given.pop("expert_count"), "num_experts_per_tok": given.pop("expert_used_count")}


def _same_rope(given: Keys, common: Keys) -> None:
    if given.get("rope.freq_base_swa") == common["rope_parameters"]["rope_theta"]:
        del given["rope.freq_base_swa"]


def _llama(given: Keys, common: Keys) -> Keys:
    """It calls a Mistral and a Mixtral a Llama."""
    if not given.get("expert_count"):
        return {"model_type": "llama"}
    if given.get("expert_feed_forward_length") == common["intermediate_size"]:
        del given["expert_feed_forward_length"]
    return {"model_type": "mixtral"} | _experts(given)


def _qwen3_moe(given: Keys, common: Keys) -> Keys:
    count, chosen = _experts(given).values()
    inner = given.pop("expert_feed_forward_length", common["intermediate_size"] // max(chosen, 1))
    sizes = {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": inner}
    return {"model_type": "qwen3_moe", "norm_topk_prob": True} | sizes


def _gpt_oss(given: Keys, common: Keys) -> Keys:
    _same_rope(given, common)
    rope = common["rope_parameters"]
    rope = {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope  # which early files do not record
    own = {
        "model_type": "gpt_oss",
        "intermediate_size": given.pop("expert_feed_forward_length"),
        "rope_parameters": rope,
    }
    return own | _experts(given) | _windows(given, common, 2, given[WINDOW])


def _gemma(given: Keys, common: Keys, largest: int, final_cap: float) -> Keys:
    """No file records the scale of its queries. The largest model, known by its blocks, has another."""
    is_largest = common["num_hidden_layers"] == largest
    scalar = common["hidden_size"] // common["num_attention_heads"] if is_largest else common["head_dim"]
    cap = given.pop("final_logit_softcapping", final_cap) or None
    return {"query_pre_attn_scalar": scalar, "final_logit_softcapping": cap}


def _gemma2(given: Keys, common: Keys) -> Keys:
    _same_rope(given, common)
    own = {"model_type": "gemma2", "attn_logit_softcapping": given.pop("attn_logit_softcapping", 50.0)}
    return own | _gemma(given, common, 46, 30.0) | _windows(given, common, 2, 4096)


def _gemma3(given: Keys, common: Keys) -> Keys:
    local = {"rope_type": "default", "rope_theta": given.pop("rope.freq_base_swa", 10000.0)}
    own = {"model_type": "gemma3_text", "rope_parameters": {FULL: common["rope_parameters"], SLIDING: local}}
    return own | _gemma(given, common, 62, 0.0) | _windows(given, common, 6)


def _phi3(given: Keys, common: Keys) -> Keys:
    """The file's window is the model's, although llama.cpp leaves it out."""
    rope, turned = common["rope_parameters"], given.pop("rope.dimension_count", common["head_dim"])
    # Half a column more where the quotient's rounding would lose one.
    part = next(
        x for x in (y / common["head_dim"] for y in (turned, turned + 0.5)) if int(x * common["head_dim"]) >= turned
    )
    own = {"model_type": "phi3", "sliding_window": given.pop(WINDOW, 0) or None}
    original = rope.get(ORIGINAL_CONTEXT, common["max_position_embeddings"])
    return own | {ORIGINAL_CONTEXT: original, "rope_parameters": rope | {"partial_rotary_factor": part}}


def _smollm3(given: Keys, common: Keys) -> Keys:
    return {"model_type": "smollm3", "no_rope_layers": list(map(int, _pattern(given, ROPES, 4, common)))}


def _granite(given: Keys, common: Keys) -> Keys:
    if not given.get("rope.scaling.finetuned", True):
        raise BadInput("its rope.scaling.finetuned is false, by which a Granite has no RoPE; that is unsupported")
    return {
        "model_type": "granite",
        "logits_scaling": given.pop("logit_scale"),
        "residual_multiplier": given.pop("residual_scale", 0) or 1.0,
        "embedding_multiplier": given.pop("embedding_scale", 0) or 1.0,
        "attention_multiplier": given.pop("attention.scale", 0) or common["head_dim"] ** -0.5,
    }


class Family(NamedTuple):
    # From the file's keys, out of which it takes its own, and the settings that all have: a config's others.
    settings: Callable[[Keys, Keys], Keys]
    is_llama: bool = False  # its MLP may have biases, and RoPE turns neighbouring rows of q and k together


def _plain(model_type: str) -> Family:
    return Family(lambda given, common: {"model_type": model_type})


FAMILIES = {
    "llama": Family(_llama, is_llama=True),
    "qwen2": _plain("qwen2"),
    "qwen3": _plain("qwen3"),
    "qwen3moe": Family(_qwen3_moe),
    "gemma2": Family(_gemma2),
    "gemma3": Family(_gemma3),
    "gpt-oss": Family(_gpt_oss),
    "granite": Family(_granite, is_llama=True),
    "olmo2": _plain("olmo2"),
    "phi3": Family(_phi3),
    "smollm3": Family(_smollm3, is_llama=True),
}
