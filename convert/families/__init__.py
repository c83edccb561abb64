"""The models that can be converted. A family is a function from a transformers config to an `Architecture`."""

from .llama import llama, mistral
from .qwen import qwen2, qwen3

FAMILIES = {"llama": llama, "mistral": mistral, "qwen2": qwen2, "qwen3": qwen3}  # by `model_type`
