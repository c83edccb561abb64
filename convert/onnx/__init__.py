"""Exact models as standard ONNX, and any ONNX model as an exact one."""

from .capturing import make_reproducible
from .files import export_onnx, find_difference, onnx_path
from .importing import OnnxModule, from_onnx
from .saving import save_onnx

__all__ = ["OnnxModule", "export_onnx", "find_difference", "from_onnx", "make_reproducible", "onnx_path", "save_onnx"]
