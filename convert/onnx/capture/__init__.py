"""Any torch module as an exact one, by way of torch's ONNX export."""
