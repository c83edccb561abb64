"""The runs of an export in stock ONNX Runtime."""

import glob
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..convert.onnx.emitter import build_onnx
from .memory import memory_present
from .runners import Runner, steps
from .tracing import Trace, tracing


def _onnx_outputs(session: Any, names: list[str], ids: Tensor, mask: Tensor, cached: bool) -> list[Tensor]:
    """Feeds a session as `generate` would."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    pasts = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    past = {x.name: np.zeros((len(ids), x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}
    wanted = [*names, *(name.replace("past_key_values", "present") for name in past)]
    parts, seen = [], 0
    for step, places in zip(steps(ids, cached), steps(positions, cached), strict=True):
        seen += step.shape[1]
        feeds = {"input_ids": step, "attention_mask": mask[:, :seen], "position_ids": places}
        outputs = session.run(wanted, {name: x.contiguous().numpy() for name, x in feeds.items()} | past)
        past = dict(zip(past, outputs[len(names) :], strict=True))
        parts.append(outputs[: len(names)])
    return [torch.from_numpy(np.concatenate(one, 1)) for one in zip(*parts, strict=True)]


def onnx_logits(session: Any, ids: Tensor, mask: Tensor | None = None, cached: bool = False) -> Tensor:
    return _onnx_outputs(session, ["logits"], ids, torch.ones_like(ids) if mask is None else mask, cached)[0]


def _is_huge(path: Path) -> bool:
    """A default session copies the weights into its own layout. These it must read in place, from the file."""
    return sum(file.stat().st_size for file in path.parent.glob(f"{glob.escape(path.name)}*")) > memory_present() / 2


def _session_options(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    if _is_huge(path):
        options.add_session_config_entry("session.disable_prepacking", "1")
    return options


def _onnx_trace(model: SamebitsForCausalLM, path: Path, ids: Tensor, cached: bool) -> Trace:
    """Exporting again, under hooks, tells which value of the graph each module gave."""
    with tracing(model, keep=lambda value: value.text) as values:
        build_onnx(model, lambda name, _: onnx.TensorProto(name=name))
    graph = onnx.load(path, format="protobuf", load_external_data=False)
    present = {name for node in graph.graph.node for name in node.output}
    names = [name for name in dict.fromkeys(values.values()) if name in present]
    graph.graph.output.extend(onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, None) for x in names)
    options = _session_options(path)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
    outputs = dict(zip(names, _onnx_outputs(session, names, ids, torch.ones_like(ids), cached), strict=True))
    return {module: {"": outputs[name]} for module, name in values.items() if name in outputs}


def onnx_runners(model: SamebitsForCausalLM, path: Path) -> Iterator[Runner]:
    @cache  # opened on first use, so that a failure to open is that run's failure
    def session() -> Any:
        return onnxruntime.InferenceSession(path, _session_options(path), providers=["CPUExecutionProvider"])

    def run(ids: Tensor, cached: bool) -> tuple[Tensor, str]:
        kernel = f"{onnxruntime.__version__} {session().get_providers()[0]}{', not prepacked' * _is_huge(path)}"
        return onnx_logits(session(), ids, cached=cached), kernel

    for name, cached in (("ONNX Runtime", False), ("ONNX Runtime, cached decoding", True)):
        yield Runner(name, "cpu", partial(run, cached=cached), partial(_onnx_trace, model, path, cached=cached))
