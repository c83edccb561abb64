"""Exact models as standard ONNX, and any ONNX model as an exact one."""

from .capture.reproducible import make_reproducible
from .export.files import export_onnx, find_difference, onnx_path
from .importer.importing import OnnxModule, from_onnx
from .importer.saving import save_onnx

__all__ = ["OnnxModule", "export_onnx", "find_difference", "from_onnx", "make_reproducible", "onnx_path", "save_onnx"]
