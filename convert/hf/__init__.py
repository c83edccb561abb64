"""Exact models as transformers models. Importing this teaches the Auto classes our model type."""

from transformers import AutoConfig, AutoModelForCausalLM

from ..checkpoint.config import SamebitsConfig
from .loading import build_model, load, load_model, patch_model
from .model import SamebitsForCausalLM
from .sampling import SamplerProcessor

AutoConfig.register(SamebitsConfig.model_type, SamebitsConfig, exist_ok=True)
AutoModelForCausalLM.register(SamebitsConfig, SamebitsForCausalLM, exist_ok=True)

__all__ = ["SamebitsForCausalLM", "SamplerProcessor", "build_model", "load", "load_model", "patch_model"]
