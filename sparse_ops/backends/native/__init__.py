"""The CPU kernels: a small C++ core that does not link against torch, and the two back ends that drive it."""

from .eager import Native, instruction_sets
from .program import Program

__all__ = ["Native", "Program", "instruction_sets"]
