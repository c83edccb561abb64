"""Computing: the arithmetic, the modules and the kernels. Knows no transformers and no files."""

from .backends.native import Native, instruction_sets
from .backends.reference import Reference, SciPy
from .dispatch import use_backend
from .engine.sampling import Sampler
from .errors import BadInput, Damaged
from .factors import DoubleSparseLegacy
from .general.layers import cross_entropy
from .general.optimisers import LAMB, AdamW, clip_grad_norm_
from .general.randomness import dropout, set_determinism, stable_randn
from .model.modules import DenseLinear, SparsifiedLinear

__all__ = [
    "LAMB",
    "AdamW",
    "BadInput",
    "Damaged",
    "DenseLinear",
    "DoubleSparseLegacy",
    "Native",
    "Reference",
    "Sampler",
    "SciPy",
    "SparsifiedLinear",
    "clip_grad_norm_",
    "cross_entropy",
    "dropout",
    "instruction_sets",
    "set_determinism",
    "stable_randn",
    "use_backend",
]
