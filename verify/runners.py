"""The independent ways to compute one model's logits."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..sparse_ops import BadInput, Native, Reference, SciPy, instruction_sets, use_backend
from ..sparse_ops.backend import Backend, gpu_backend
from ..sparse_ops.devices import devices_present, find_device, gpu_problem, has_kernels
from ..sparse_ops.ranks import Ranks
from .tracing import Trace, tracing

DECODED_TOKENS = 16

Run = Callable[[Tensor], tuple[Tensor, str]]  # token ids to logits, and the kernel that made them


@dataclass(frozen=True)
class Runner:
    name: str
    device: str
    run: Run
    trace: Callable[[Tensor], Trace]  # the same run again, with every module's output


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def choose_devices(asked: Sequence[str] | None, ranks: Ranks, need_kernels: bool = True) -> list[str]:
    """By default all that are present; among several ranks, the CPU and, if each rank has one, its own GPU."""
    if asked is None and ranks.size > 1:
        own = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        own_gpu = all(ranks.from_each(lambda: own in devices_present() and has_kernels(own)))
        asked = ["cpu", "cuda"] if own_gpu else ["cpu"]
    if asked is not None and not asked:
        raise BadInput("no device was given")

    def find(name: str) -> str:
        device = find_device(name)
        if asked and need_kernels and device.type == "cuda" and (problem := gpu_problem(device)):
            raise BadInput(f"{device}: {problem}")
        return str(device)

    return ranks.together(lambda: sorted(set(map(find, asked or devices_present()))))


def steps(ids: Tensor, cached: bool) -> list[Tensor]:
    """All at once, or a prefill and then the last tokens one by one."""
    decoded = min(DECODED_TOKENS, ids.shape[1] - 1) if cached else 0
    return list(ids.split([ids.shape[1] - decoded, *[1] * decoded], 1))


def model_logits(model: SamebitsForCausalLM, backend: Backend, ids: Tensor, cached: bool = False) -> Tensor:
    ids = ids.to(model.device)
    with use_backend(backend):
        if not cached:
            return model(ids, use_cache=False).logits.cpu()
        store = model.new_cache()
        return torch.cat([model(step, cache=store).logits for step in steps(ids, cached)], 1).cpu()


def _native(model: SamebitsForCausalLM, isa: str | None, ids: Tensor, cached: bool = False) -> tuple[Tensor, str]:
    native = Native(isa)
    logits = model_logits(model, native, ids, cached)
    return logits, f"{native.isa} ×{torch.get_num_threads()}: {', '.join(native.kernels_used)}"


def _by_module(model: SamebitsForCausalLM, ids: Tensor) -> tuple[Tensor, str]:
    with threads(1), model.model.register_forward_hook(lambda *_: None):
        return _native(model, None, ids)


@contextmanager
def visiting(model: SamebitsForCausalLM, device: str) -> Iterator[SamebitsForCausalLM]:
    home = model.device
    try:
        yield model.to(device)
    finally:
        model.to(home)


def _reference(model: SamebitsForCausalLM, ids: Tensor) -> tuple[Tensor, str]:
    return model_logits(model, Reference(), ids), "float64 torch.matmul"


def fast_backend(device: str) -> tuple[Any, str]:
    """A new one, so that it has used no kernels yet, and what it runs on."""
    if device == "cpu":
        return (native := Native()), f"{native.isa} ×{torch.get_num_threads()}"
    return type(gpu_backend(torch.device(device)))(), torch.cuda.get_device_name(device)


def _triton(model: SamebitsForCausalLM, ids: Tensor, cached: bool = False) -> tuple[Tensor, str]:
    backend, name = fast_backend(str(model.device))
    return model_logits(model, backend, ids, cached), f"{name}: {', '.join(backend.kernels_used)}"


def _runner(name: str, device: str, model: SamebitsForCausalLM, logits: Run) -> Runner:
    def run(ids: Tensor) -> tuple[Tensor, str]:
        with visiting(model, device):
            return logits(ids)

    def trace(ids: Tensor) -> Trace:
        with tracing(model, keep=Tensor.cpu) as calls:
            run(ids)
        by_module: dict[str, list[Tensor]] = {}
        for call, output in calls.items():
            by_module.setdefault(call.partition("#")[0], []).append(output)
        return {module: {"": torch.cat(outputs, 1)} for module, outputs in by_module.items()}

    return Runner(name, device, run, trace)


def reference_runner(model: SamebitsForCausalLM, device: str = "cpu", name: str = "dense reference") -> Runner:
    return _runner(name, device, model, partial(_reference, model))


def _kernel_runs(model: SamebitsForCausalLM, device: str) -> dict[str, Run]:
    if not has_kernels(device):
        return {}
    if device != "cpu":
        return {"Triton": partial(_triton, model), "Triton, cached decoding": partial(_triton, model, cached=True)}
    ours = instruction_sets()
    everywhere = model.ranks.from_each(lambda: ours)  # the ranks must make the same runs
    shared = [isa for isa in everywhere[0] if all(isa in theirs for theirs in everywhere)]
    return {f"native {isa}": partial(_native, model, isa) for isa in shared} | {
        "native, cached decoding": partial(_native, model, None, cached=True),
        "native, module by module": partial(_by_module, model),
        "SciPy CSR": lambda ids: (model_logits(model, SciPy(), ids), "int64 csr_array"),
    }


def torch_runners(model: SamebitsForCausalLM, devices: Sequence[str]) -> Iterator[Runner]:
    """On each device the dense reference, and then the kernels."""
    for device in devices:
        yield reference_runner(model, device)
        yield from (_runner(name, device, model, run) for name, run in _kernel_runs(model, device).items())
