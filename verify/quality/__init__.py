"""How good a model is, and how close to stock transformers."""

from .closeness import Agreement, agreement

__all__ = ["Agreement", "agreement"]
