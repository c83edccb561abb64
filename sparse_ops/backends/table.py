"""The back ends that compute at once. `verify`, `selftest` and the tests run each one that is listed here."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ..batch import Value
from ..devices import find_device, gpu_problem, has_kernels
from ..dispatch import Backend, chosen_backend
from ..errors import BadInput
from .native import Native, instruction_sets
from .reference import Reference, SciPy


def _triton() -> Any:
    from .gpu.eager import Triton

    return Triton()


class Entry(NamedTuple):
    name: str
    make: Callable[[], Any]  # a new one, whose `describe(device)` says which kernels it has used
    runs_on: Callable[[str], bool] = "cpu".__eq__
    general: bool = False  # it has code of its own for the general arithmetic


REFERENCE = Entry("dense reference", Reference, lambda device: True, general=True)
TRITON = Entry("Triton", _triton, lambda device: device != "cpu" and has_kernels(device))
BACKENDS = [
    REFERENCE,
    *(Entry(f"native {isa}", partial(Native, isa), general=True) for isa in instruction_sets()),
    Entry("SciPy CSR", SciPy),
    TRITON,
]


def fastest(device: str) -> Entry:
    return Entry("native", Native) if device == "cpu" else TRITON


def repeats_reference(backend: Any, operation: str) -> bool:
    """To compare such an operation with the reference would prove nothing."""
    return isinstance(backend, Reference) and type(backend) is not Reference and operation not in vars(type(backend))


@cache
def default_backend(device: torch.device | str) -> Backend:
    if device != "cpu" and (problem := gpu_problem(find_device(device))):
        raise BadInput(f"{device}: {problem}; `with use_backend(Reference()):` runs there, slowly")
    return fastest(str(device)).make()


def eager_ops(x: Value) -> Backend:
    return chosen_backend.get() or default_backend("cpu" if x.is_cpu else x.device)
