"""The independent ways to compute one model's logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..sparse_ops import Native, Reference, SciPy, instruction_sets, use_backend
from ..sparse_ops.backend import Backend

DECODED_TOKENS = 16


@dataclass(frozen=True)
class Runner:
    name: str
    device: str
    run: Callable[[Tensor], tuple[Tensor, str]]  # token ids to logits, and the kernel that made them


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def devices_present() -> list[str]:
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]


def _steps(ids: Tensor, cached: bool) -> list[Tensor]:
    """All at once, or a prefill and then the last tokens one by one."""
    decoded = min(DECODED_TOKENS, ids.shape[1] - 1) if cached else 0
    return list(ids.split([ids.shape[1] - decoded, *[1] * decoded], 1))


def model_logits(model: SamebitsForCausalLM, backend: Backend, ids: Tensor, cached: bool = False) -> Tensor:
    ids = ids.to(model.device)
    with use_backend(backend):
        if not cached:
            return model(ids, use_cache=False).logits.cpu()
        cache = model.new_cache()
        return torch.cat([model(step, cache=cache).logits for step in _steps(ids, cached)], 1).cpu()


def _native(model: SamebitsForCausalLM, isa: str | None, ids: Tensor, cached: bool = False) -> tuple[Tensor, str]:
    native = Native(isa)
    logits = model_logits(model, native, ids, cached)
    return logits, f"{native.isa} ×{torch.get_num_threads()}: {', '.join(native.kernels_used)}"


def _by_module(model: SamebitsForCausalLM, ids: Tensor) -> tuple[Tensor, str]:
    with threads(1), model.model.register_forward_hook(lambda *_: None):
        return _native(model, None, ids)


def _scipy(model: SamebitsForCausalLM, ids: Tensor) -> tuple[Tensor, str]:
    return model_logits(model, SciPy(), ids), "int64 csr_array"


def reference_logits(model: SamebitsForCausalLM, device: str, ids: Tensor) -> tuple[Tensor, str]:
    home = model.device
    try:
        return model_logits(model.to(device), Reference(), ids), "float64 torch.matmul"
    finally:
        model.to(home)


def torch_runners(model: SamebitsForCausalLM) -> Iterator[Runner]:
    """The dense reference comes first."""
    for device in devices_present():
        yield Runner("dense reference", device, partial(reference_logits, model, device))
    for isa in instruction_sets():
        yield Runner(f"native {isa}", "cpu", partial(_native, model, isa))
    yield Runner("native, cached decoding", "cpu", partial(_native, model, None, cached=True))
    yield Runner("native, module by module", "cpu", partial(_by_module, model))
    yield Runner("SciPy CSR", "cpu", partial(_scipy, model))


def onnx_logits(session: Any, ids: Tensor, mask: Tensor | None = None, cached: bool = False) -> Tensor:
    """Feeds a session as `generate` would."""
    mask = torch.ones_like(ids) if mask is None else mask
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    pasts = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    past = {x.name: np.zeros((len(ids), x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    parts, seen = [], 0
    for step, places in zip(_steps(ids, cached), _steps(positions, cached), strict=True):
        seen += step.shape[1]
        feeds = {"input_ids": step, "attention_mask": mask[:, :seen], "position_ids": places}
        logits, *present = session.run(outputs, {name: x.contiguous().numpy() for name, x in feeds.items()} | past)
        past = dict(zip(past, present, strict=True))
        parts.append(torch.from_numpy(logits))
    return torch.cat(parts, 1)


def onnx_runners(path: Path) -> Iterator[Runner]:
    sessions: list[Any] = []  # opened on first use, so that a failure to open is that run's failure

    def run(ids: Tensor, cached: bool) -> tuple[Tensor, str]:
        if not sessions:
            sessions.append(onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]))
        return onnx_logits(
            sessions[0], ids, cached=cached
        ), f"{onnxruntime.__version__} {sessions[0].get_providers()[0]}"

    yield Runner("ONNX Runtime", "cpu", partial(run, cached=False))
    yield Runner("ONNX Runtime, cached decoding", "cpu", partial(run, cached=True))
