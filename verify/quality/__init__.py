"""How good a model is, and how close to stock transformers."""

from ...convert.calibration.agreement import Agreement, agreement

__all__ = ["Agreement", "agreement"]
