"""The models that can be converted. A family is a function from a transformers config to an `Architecture`."""

from .gemma import gemma2, gemma3
from .gpt_oss import gpt_oss
from .llama import granite, llama, olmo2, smollm3
from .mistral import ministral, mistral, mixtral
from .phi import phi3
from .qwen import qwen2, qwen3, qwen3_moe

FAMILIES = {  # by `model_type`
    "llama": llama,
    "mistral": mistral,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "gemma2": gemma2,
    "gemma3_text": gemma3,
    "gpt_oss": gpt_oss,
    "granite": granite,
    "ministral": ministral,
    "mixtral": mixtral,
    "olmo2": olmo2,
    "phi3": phi3,
    "qwen3_moe": qwen3_moe,
    "smollm3": smollm3,
}
