"""What `compress` and `quantize` share. It is ordinary floating point: the promise starts after it."""
