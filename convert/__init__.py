"""Weights in and out. Importing this also lets `AutoModelForCausalLM` open samebits checkpoints."""

from .conversion import convert
from .exporting import export_hf, export_legacy
from .hf import SamebitsForCausalLM, SamplerProcessor, load, patch_model
from .onnx import export_onnx, from_onnx, make_reproducible, save_onnx

__all__ = [
    "SamebitsForCausalLM",
    "SamplerProcessor",
    "convert",
    "export_hf",
    "export_legacy",
    "export_onnx",
    "from_onnx",
    "load",
    "make_reproducible",
    "patch_model",
    "save_onnx",
]
