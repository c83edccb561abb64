"""Computing: the arithmetic, the modules and the kernels. Knows no transformers and no files."""

from . import opaque  # noqa: F401  registers the custom operators before torch.compile meets them
from .backend import use_backend
from .errors import BadInput, Damaged
from .factors import DoubleSparseLegacy
from .general.randomness import set_determinism, stable_randn
from .modules import DenseLinear, SparsifiedLinear
from .native import Native, instruction_sets
from .reference import Reference, SciPy
from .sampling import Sampler

__all__ = [
    "BadInput",
    "Damaged",
    "DenseLinear",
    "DoubleSparseLegacy",
    "Native",
    "Reference",
    "Sampler",
    "SciPy",
    "SparsifiedLinear",
    "instruction_sets",
    "set_determinism",
    "stable_randn",
    "use_backend",
]
