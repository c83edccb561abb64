"""Any ONNX model as an exact torch module, and back."""
