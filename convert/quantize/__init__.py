"""Makes a low-bit checkpoint from a dense model. This is ordinary floating point: the promise starts after it."""

from .quantizing import Settings, quantize

__all__ = ["Settings", "quantize"]
