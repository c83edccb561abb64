"""Stock ONNX Runtime, and the runs of an export in it."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..convert.onnx.export.building import Layout, build_onnx
from .guard.tracing import Trace, tracing
from .memory import memory_present
from .runners import Inputs, Outputs, Runner, steps

PREFILL_TOKENS = 128
Feeds = Mapping[str, Tensor]


def _is_huge(path: Path) -> bool:
    return 2 * sum(file.stat().st_size for file in path.parent.glob(f"{glob.escape(path.name)}*")) > memory_present()


def open_session(model: Path | bytes, optimised: bool = True, settings: Mapping[str, str] = {}) -> Any:
    """On as many threads as torch has. By default a session copies every weight; a huge file's are left in the file."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {"disable_prepacking": str(int(isinstance(model, Path) and _is_huge(model))), **settings}.items():
        options.add_session_config_entry(f"session.{key}", value)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_session(session: Any, feeds: Feeds, names: Sequence[str] | None = None) -> Outputs:
    arrays = {name: x.cpu().contiguous().numpy() for name, x in feeds.items()}
    return tuple(map(torch.from_numpy, session.run(names, arrays)))


def _gives_last_alone(session: Any) -> bool:
    return session.get_outputs()[0].shape[1] == 1


def run_in_steps(
    session: Any, feeds: Feeds, cached: bool, names: Sequence[str] = ("logits",), most: int | None = None
) -> Outputs:
    """The named outputs of an export, each over all the tokens, and then its last `present`s.

    The graph holds a score for each pair of a new token and a key, so a long prompt goes in parts, through the cache.
    """
    past = {x.name: feeds[x.name] for x in session.get_inputs() if x.name.startswith("past_key_values")}
    wanted = [*names, *(name.replace("past_key_values", "present") for name in past)]
    ids, mask = feeds["input_ids"], feeds["attention_mask"]
    parts, seen = [], mask.shape[1] - ids.shape[1]
    sizes = [part.shape[1] for step in steps(ids, cached) for part in step.split(most or PREFILL_TOKENS, 1)]
    for step, places in zip(ids.split(sizes, 1), feeds["position_ids"].split(sizes, 1), strict=True):
        seen += step.shape[1]
        given = {"input_ids": step, "attention_mask": mask[:, :seen], "position_ids": places}
        outputs = run_session(session, given | past, wanted)
        past = dict(zip(past, outputs[len(names) :], strict=True))
        parts.append(outputs[: len(names)])
    return *(torch.cat(one, 1) for one in zip(*parts, strict=True)), *past.values()


def run_on_ids(
    session: Any, ids: Tensor, cached: bool, names: Sequence[str] = ("logits",), mask: Tensor | None = None
) -> Outputs:
    """Feeds a session as `generate` would."""
    pasts = [x for x in session.get_inputs() if x.name.startswith("past_key_values")]
    feeds = {x.name: torch.zeros(len(ids), x.shape[1], 0, x.shape[3], dtype=torch.float32) for x in pasts}
    mask = torch.ones_like(ids) if mask is None else mask
    feeds |= {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    if not _gives_last_alone(session):
        return run_in_steps(session, feeds, cached, names)[: len(names)]
    outputs = run_in_steps(session, feeds, cached, names, most=1)[: len(names)]  # the only way to every token's
    for whole, at_once in zip(outputs, () if cached else run_in_steps(session, feeds, cached, names), strict=False):
        whole[:, -1] = at_once[:, -1]
    return outputs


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
    graph = onnx.load(path, format="protobuf", load_external_data=False)
    with tracing(model, keep=lambda value: value.text) as values:
        build_onnx(model, Layout.of(graph))
    present = {name for node in graph.graph.node for name in node.output}
    names = [name for name in dict.fromkeys(values.values()) if name in present]
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    settings = {"model_external_initializers_file_folder_path": _follow_links(graph, path), "disable_prepacking": "1"}
    session = open_session(graph.SerializeToString(), settings=settings)
    outputs = dict(zip(names, run_on_ids(session, ids, cached, names), strict=True))
    return {module: {"": outputs[name]} for module, name in values.items() if name in outputs}


def export_runners(path: Path, model: SamebitsForCausalLM | None = None) -> Iterator[Runner]:
    """Beside its `model` they take token ids and give logits. Otherwise they take and give all that the graph does."""
    session = cache(partial(open_session, path))  # opened on first use, so that a failure to open is that run's

    def run(inputs: Inputs, cached: bool) -> tuple[Outputs, str]:
        kernel = f"{onnxruntime.__version__} {session().get_providers()[0]}{', not prepacked' * _is_huge(path)}"
        if model is not None:
            return run_on_ids(session(), inputs, cached), kernel
        logits, *presents = run_in_steps(session(), inputs, cached)
        return (logits[:, -1:] if _gives_last_alone(session()) else logits, *presents), kernel

    for name, cached in (("ONNX Runtime", False), ("ONNX Runtime, cached decoding", True)):
        runner = Runner(name, "cpu", partial(run, cached=cached))
        yield runner if model is None else replace(runner, trace=partial(_onnx_trace, model, path, cached=cached))
