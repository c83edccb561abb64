"""Weights in and out. Importing this also lets `AutoModelForCausalLM` open samebits checkpoints."""

from .conversion import convert
from .hf import SamebitsForCausalLM, load, patch_model
from .onnx import export_onnx

__all__ = ["SamebitsForCausalLM", "convert", "export_onnx", "load", "patch_model"]
