"""The runs of an export in stock ONNX Runtime."""

import glob
import os
from collections.abc import Iterator, Mapping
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

PREFILL_TOKENS = 128
RUNS = {"ONNX Runtime": False, "ONNX Runtime, cached decoding": True}


def run_in_steps(session: Any, feeds: Mapping[str, Tensor], names: list[str], cached: bool) -> list[Tensor]:
    """The named outputs of an export, each over all the tokens, and then its last `present`s.

    The graph holds a score for each pair of a new token and a key, so a long prompt goes in parts, through the cache.
    """
    past = {x.name: feeds[x.name].numpy() for x in session.get_inputs() if x.name.startswith("past_key_values")}
    wanted = [*names, *(name.replace("past_key_values", "present") for name in past)]
    ids, mask = feeds["input_ids"], feeds["attention_mask"]
    parts, seen = [], mask.shape[1] - ids.shape[1]
    sizes = [part.shape[1] for step in steps(ids, cached) for part in step.split(PREFILL_TOKENS, 1)]
    for step, places in zip(ids.split(sizes, 1), feeds["position_ids"].split(sizes, 1), strict=True):
        seen += step.shape[1]
        given = {"input_ids": step, "attention_mask": mask[:, :seen], "position_ids": places}
        outputs = session.run(wanted, {name: x.contiguous().numpy() for name, x in given.items()} | past)
        past = dict(zip(past, outputs[len(names) :], strict=True))
        parts.append(outputs[: len(names)])
    return [
        torch.from_numpy(x) for x in (*(np.concatenate(one, 1) for one in zip(*parts, strict=True)), *past.values())
    ]


def _onnx_outputs(session: Any, names: list[str], ids: Tensor, mask: Tensor, cached: bool) -> list[Tensor]:
    """Feeds a session as `generate` would."""
    pasts = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    feeds = {x.name: torch.zeros(len(ids), x.shape[1], 0, x.shape[3], dtype=torch.float32) for x in pasts}
    feeds |= {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    return run_in_steps(session, feeds, names, cached)[: len(names)]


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


def export_session(path: Path) -> Any:
    return onnxruntime.InferenceSession(path, _session_options(path), providers=["CPUExecutionProvider"])


def _follow_links(graph: onnx.ModelProto, path: Path) -> str:
    """Names the data's real files, and gives their folder. A session made from bytes follows no link out of it."""
    entries = [entry for x in graph.graph.initializer for entry in x.external_data if entry.key == "location"]
    files = [(path.parent / entry.value).resolve() for entry in entries]
    folder = os.path.commonpath([file.parent for file in files] or [path.parent])
    for entry, file in zip(entries, files, strict=True):
        entry.value = file.relative_to(folder).as_posix()
    return folder


def _onnx_trace(model: SamebitsForCausalLM, path: Path, ids: Tensor, cached: bool) -> Trace:
    """Exporting again, under hooks, tells which value of the graph each module gave."""
    with tracing(model, keep=lambda value: value.text) as values:
        build_onnx(model, lambda name, _: onnx.TensorProto(name=name))
    graph = onnx.load(path, format="protobuf", load_external_data=False)
    present = {name for node in graph.graph.node for name in node.output}
    names = [name for name in dict.fromkeys(values.values()) if name in present]
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options, folder = _session_options(path), _follow_links(graph, path)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])
    outputs = dict(zip(names, _onnx_outputs(session, names, ids, torch.ones_like(ids), cached), strict=True))
    return {module: {"": outputs[name]} for module, name in values.items() if name in outputs}


def onnx_runners(model: SamebitsForCausalLM, path: Path) -> Iterator[Runner]:
    session = cache(partial(export_session, path))  # opened on first use, so that a failure to open is that run's

    def run(ids: Tensor, cached: bool) -> tuple[Tensor, str]:
        kernel = f"{onnxruntime.__version__} {session().get_providers()[0]}{', not prepacked' * _is_huge(path)}"
        return onnx_logits(session(), ids, cached=cached), kernel

    for name, cached in RUNS.items():
        yield Runner(name, "cpu", partial(run, cached=cached), partial(_onnx_trace, model, path, cached=cached))
