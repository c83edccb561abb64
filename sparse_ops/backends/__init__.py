"""Those who carry out a model's operations."""

import torch

from ..batch import Value
from ..dispatch import Backend
from .opaque import OPAQUE
from .table import eager_ops


def ops(x: Value) -> Backend:
    """The back end for an operation on `x`: the chosen one, or else the fastest."""
    return OPAQUE if torch.compiler.is_compiling() else eager_ops(x)
