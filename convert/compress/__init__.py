"""Makes double-sparse factors from a dense Llama. This is ordinary floating point: the promise starts after it."""

from .compression import compress
from .settings import Settings

__all__ = ["Settings", "compress"]
