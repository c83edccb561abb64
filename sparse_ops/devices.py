"""The devices that can run the arithmetic, and why another cannot."""

import os
from importlib.util import find_spec

import torch

from .errors import BadInput

OLDEST_GPU = (8, 0)  # the first with the int8 tensor cores that Triton uses


def gpu_problem(device: torch.device | str) -> str | None:
    """Why the kernels cannot run on a GPU that is present."""
    if torch.version.hip:
        return "the kernels are for NVIDIA GPUs only"
    if (found := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
        return "it has compute capability {}.{}, and the kernels need {}.{} or newer".format(*found, *OLDEST_GPU)
    return None if find_spec("triton") else "the kernels need Triton, which torch's CUDA build for Linux installs"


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
        raise BadInput(f"the device 'cuda:{index}' is not present: this torch {seen}")
    return torch.device("cuda", index)


def has_kernels(device: str) -> bool:
    return device == "cpu" or not gpu_problem(device)


def devices_present() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
