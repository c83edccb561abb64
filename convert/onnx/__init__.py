"""Exact models as standard ONNX."""

from .files import export_onnx, find_difference, onnx_path

__all__ = ["export_onnx", "find_difference", "onnx_path"]
