"""The independent ways to compute one model's outputs."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..sparse_ops import BadInput, use_backend
from ..sparse_ops.backends.table import BACKENDS, REFERENCE, Entry, fastest
from ..sparse_ops.devices import devices_present, find_device, gpu_problem, has_kernels
from ..sparse_ops.dispatch import Backend
from ..sparse_ops.parallel.ranks import Ranks
from .guard.tracing import Trace, tracing

DECODED_TOKENS = 16

Outputs = tuple[Tensor, ...]
Inputs = Any  # a checkpoint's token ids, or a graph's tensors by name


@dataclass(frozen=True)
class Runner:
    name: str
    device: str
    run: Callable[[Inputs], tuple[Outputs, str]]  # it also says which kernels ran
    trace: Callable[[Inputs], Trace] = lambda inputs: {}  # the same run again, with what each part gave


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


@contextmanager
def visiting(model: Any, device: str) -> Iterator[None]:
    home = model.device
    try:
        model.to(device)
        yield
    finally:
        model.to(home)


def backend_runner(
    entry: Entry,
    device: str,
    compute: Callable[[Inputs], Outputs],
    watch: Callable[[Callable[[], Any]], Trace],
    thread_count: int | None = None,
) -> Runner:
    """`watch` makes a call, and gives what the model's parts gave meanwhile."""

    def run(inputs: Inputs) -> tuple[Outputs, str]:
        with use_backend(backend := entry.make()), threads(thread_count or torch.get_num_threads()):
            return compute(inputs), backend.describe(device)

    return Runner(entry.name, device, run, lambda inputs: watch(partial(run, inputs)))


def _logits(model: SamebitsForCausalLM, ids: Tensor, cached: bool) -> Tensor:
    cache = model.new_cache() if cached else None
    return torch.cat([model.logits(step, cache=cache) for step in steps(ids, cached)], 1).cpu()


def model_logits(model: SamebitsForCausalLM, backend: Backend, ids: Tensor, cached: bool = False) -> Tensor:
    with use_backend(backend):
        return _logits(model, ids, cached)


def model_runner(
    model: SamebitsForCausalLM,
    entry: Entry = REFERENCE,
    device: str = "cpu",
    cached: bool = False,
    hooked: bool = False,
) -> Runner:
    def compute(ids: Tensor) -> Outputs:
        with visiting(model, device), model.model.register_forward_hook(lambda *_: None) if hooked else nullcontext():
            return (_logits(model, ids, cached),)

    def watch(call: Callable[[], Any]) -> Trace:
        with tracing(model, keep=Tensor.cpu) as calls:
            call()
        by_module: dict[str, list[Tensor]] = {}
        for name, output in calls.items():
            by_module.setdefault(name.partition("#")[0], []).append(output)
        return {module: {"": torch.cat(outputs, 1)} for module, outputs in by_module.items()}

    return backend_runner(entry, device, compute, watch, thread_count=1 if hooked else None)


def model_runners(model: SamebitsForCausalLM, devices: Sequence[str]) -> Iterator[Runner]:
    """On each device every back end, and then the fastest in its other modes. The ranks must make the same runs."""
    for device in devices:
        present = {entry.name: entry for entry in BACKENDS if entry.runs_on(device)}
        names = list(present)
        first, *others = model.ranks.from_each(names.copy)
        yield from (model_runner(model, present[name], device) for name in first if all(name in x for x in others))
        if (fast := fastest(device)).runs_on(device):
            yield model_runner(model, fast._replace(name=f"{fast.name}, cached decoding"), device, cached=True)
        if device == "cpu":
            yield model_runner(model, fast._replace(name=f"{fast.name}, module by module"), device, hooked=True)
