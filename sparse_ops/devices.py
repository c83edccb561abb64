"""The devices that can run the arithmetic, and why another cannot."""

import os
from importlib.util import find_spec

import torch

from .errors import BadInput

OLDEST_GPU = (8, 0)  # the first with the int8 tensor cores that Triton uses
BLACKWELL = (10, 0)  # the first with instructions on pairs of floats


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def compiler_problem(capability: tuple[int, int]) -> str | None:
    """Before 13.1, ptxas fuses `mul.rn.f32x2` with `add.rn.f32x2`, although `.rn` and `--fmad=false` forbid it."""
    if capability < BLACKWELL:
        return None
    import triton

    if _release(triton.__version__) < (3, 7):
        culprit, remedy = f"Triton {triton.__version__}", "install Triton 3.7 or newer"
    elif _release((ptxas := triton.knobs.nvidia.ptxas_blackwell).version) < (13, 1):
        culprit, remedy = f"ptxas {ptxas.version} ({ptxas.path})", "unset TRITON_PTXAS_BLACKWELL_PATH"
    else:
        return None
    return (
        f"at compute capability {capability[0]}.{capability[1]}, {culprit} fuses products with sums, which gives "
        f"other bytes; {remedy}, or hide the GPU with CUDA_VISIBLE_DEVICES="
    )


def _why_no_kernels(device: torch.device | str) -> str | None:
    if torch.version.hip:
        return "the kernels are for NVIDIA GPUs only"
    if (found := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
        return "it has compute capability {}.{}, and the kernels need {}.{} or newer".format(*found, *OLDEST_GPU)
    return None if find_spec("triton") else "the kernels need Triton, which torch's CUDA build for Linux installs"


def gpu_problem(device: torch.device | str) -> str | None:
    """Why the kernels cannot run on a GPU that is present."""
    return _why_no_kernels(device) or compiler_problem(torch.cuda.get_device_capability(device))


def find_device(name: torch.device | str | int) -> torch.device:
    """With its index. Under `torchrun`, plain `cuda` is this process's own GPU."""
    try:
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    except RuntimeError as error:
        raise BadInput(f"'{name}' is not a device; give cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "mps":
        raise BadInput(f"the device '{name}' has no float64, which the exact arithmetic needs; use cpu or cuda")
    if device.type != "cuda":
        raise BadInput(f"the device '{name}' is not supported; use cpu or cuda")
    count, index = torch.cuda.device_count(), device.index
    if index is None:
        index = (torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0))) if count > 1 else 0
    if index >= count:
        seen = f"sees {count} GPU{'s' * (count != 1)}" if torch.backends.cuda.is_built() else "was built without CUDA"
        crowded = "; each rank needs a GPU of its own, so start fewer" if device.index is None and count else ""
        raise BadInput(f"the device 'cuda:{index}' is not present: this torch {seen}{crowded}")
    return torch.device("cuda", index)


def has_kernels(device: str) -> bool:
    """Kernels that would be miscompiled are an error: a check that left them out would pass on a faulty machine."""
    if device == "cpu":
        return True
    if _why_no_kernels(device):
        return False
    if problem := gpu_problem(device):
        raise BadInput(f"{device}: {problem}")
    return True


def devices_present() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
