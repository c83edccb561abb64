"""Runs an ONNX model every way there is, and says whether the bytes agree."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime
import torch
from torch import Tensor

from ..convert.onnx.corrections import corrected_since
from ..convert.onnx.importing import OnnxModule, from_onnx, model_file
from ..convert.onnx.interface import changed_interface
from ..convert.onnx.nodes import Node
from ..convert.onnx.recognition import is_our_export
from ..sparse_ops import BadInput, Native, Reference, instruction_sets, use_backend
from ..sparse_ops.general.randomness import restart_stream
from ..sparse_ops.ranks import Ranks
from .feeds import read_feeds, seeded_feeds
from .hashes import get_hash
from .inputs import SEEDED_TOKENS
from .onnx_runners import RUNS, export_session, run_in_steps
from .options import check_tokens, expected_hash
from .receipts import GraphReceipt, release
from .runners import choose_devices, threads
from .verdict import Run, Status, Verdict

Feeds = dict[str, Tensor]


@dataclass
class GraphVerdict(Verdict):
    runtime_error: float | None = None  # stock ONNX Runtime's distance from us, over the norm of its outputs
    runtime_note: str | None = None  # why there is none


def _label(node: Node) -> str:
    return f"{node.op_type} '{node.outputs[0]}'"


class Way(NamedTuple):
    name: str
    device: str
    backend: Any
    threads: int

    @property
    def kernel(self) -> str:
        return f"{self.backend.isa} ×{self.threads}" if isinstance(self.backend, Native) else "float64 torch.matmul"

    def run(self, module: OnnxModule, feeds: Feeds) -> tuple[Tensor, ...]:
        restart_stream(0)  # for a Dropout in training mode
        with use_backend(self.backend), threads(self.threads), torch.no_grad():
            outputs = module.to(self.device).run({name: x.to(self.device) for name, x in feeds.items()})
        return tuple(y.cpu() for y in outputs)

    def node_hashes(self, module: OnnxModule, feeds: Feeds) -> dict[str, str]:
        hashes: dict[str, str] = {}
        with ExitStack() as hooks:
            for node in module.graph:
                label = _label(node)
                hooks.enter_context(
                    node.register_forward_hook(lambda _, x, y, at=label: hashes.update({at: get_hash(y)}))
                )
            self.run(module, feeds)
        return hashes


def ways(devices: Sequence[str]) -> Iterator[Way]:
    """On each device the reference comes first."""
    usual = torch.get_num_threads()
    for device in devices:
        yield Way("reference", device, Reference(), usual)
        if device == "cpu":
            yield from (Way(f"native {isa}", device, Native(isa), usual) for isa in instruction_sets())
            yield Way("native, other threads", device, Native(), 3 if usual == 1 else 1)


def runtime_session(path: Path, optimised: bool = True) -> Callable[[Feeds], list[Tensor]]:
    """Stock ONNX Runtime, on as many threads as torch has."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: [torch.from_numpy(y) for y in session.run(None, {k: x.numpy() for k, x in feeds.items()})]


def distance(ours: Sequence[Tensor], stock: Sequence[Tensor]) -> float:
    """The norm of the error over the norm of the outputs, where those are finite."""
    a, b = (
        torch.cat([y.detach().flatten().double() for y in outputs]).nan_to_num(0, 0, 0) for outputs in (ours, stock)
    )
    return float(a.dist(b) / b.norm().clamp(min=1e-300))


def _runtime_note(error: Exception) -> str:
    return f"ONNX Runtime could not run it: {' '.join(str(error).split())}"


def _first_difference(expected: dict[str, str], found: dict[str, str]) -> str:
    return next((f"; first at {node}" for node in found if expected.get(node) != found[node]), "")


def _replay_problem(receipt: GraphReceipt, module: OnnxModule, nodes: dict[str, str]) -> str:
    if odd := nodes.keys() ^ receipt.nodes.keys():
        fault = "no" if min(odd) in nodes else "a needless"
        return f"the computation differs: the receipt has {fault} hash for {min(odd)}"
    first = next((node for node in module.graph if receipt.nodes[_label(node)] != nodes[_label(node)]), None)
    writer = release(receipt.software)
    if first is not None and (reason := corrected_since(module, writer).get(first.outputs[0])):
        return (
            f"the computation differs from the receipt's, first at {_label(first)}, which samebits {writer} computed "
            f"wrongly: {reason}. That has been corrected since, so write the receipt again"
        )
    return f"the computation differs from the receipt's{_first_difference(receipt.nodes, nodes)}"


class _Subject:
    """A model and its input. Our own export is hashed as its checkpoint is, by the token ids and the logits."""

    def __init__(self, path: Path, module: OnnxModule, inputs: Path | None, tokens: int, seed: int) -> None:
        self.path, self.module, self.is_seeded = path, module, inputs is None
        self.is_ours = is_our_export(self.module.skeleton)
        self.feeds = read_feeds(inputs) if inputs else seeded_feeds(self.module, 1 if self.is_ours else 2, tokens, seed)
        self.input_hash = get_hash(self.feeds["input_ids"] if self.is_ours and not inputs else self.feeds)

    def output_hash(self, outputs: Sequence[Tensor]) -> str:
        return get_hash(outputs[0] if self.is_ours or len(outputs) == 1 else list(outputs))

    def run_everything(self, verdict: GraphVerdict, every: list[Way], status: Status) -> None:
        first: tuple[Tensor, ...] | None = None
        for way in every:
            status(way.name)
            label, start = f"{way.name} on {way.device}", time.perf_counter()
            try:
                outputs = way.run(self.module, self.feeds)
            except Exception as error:  # a run that did not happen is a failure, and the others still tell something
                if isinstance(error, BadInput) and way is every[0]:
                    hint = "; if seeded inputs do not suit this model, pass --inputs" if self.is_seeded else ""
                    raise BadInput(f"{self.path}: {error}{hint}") from error
                verdict.problems.append(f"{label} failed: {type(error).__name__}: {error}")
                verdict.runs.append(Run(way.name, way.device, "did not run", None, time.perf_counter() - start))
                continue
            seconds, digest = time.perf_counter() - start, self.output_hash(outputs)
            verdict.runs.append(Run(way.name, way.device, way.kernel, digest, seconds))
            if first is None:
                first, verdict.output_hash = outputs, digest
                if any(y.isnan().any() for y in outputs):
                    verdict.problems.append(f"{label} gave NaN, whose bits devices need not agree on")
            elif get_hash(outputs) != get_hash(first):
                where = _first_difference(*(one.node_hashes(self.module, self.feeds) for one in (every[0], way)))
                verdict.problems.append(f"{label} differs from the reference{where}")
        if first is not None:
            status("ONNX Runtime")
            (self._match_runtime if self.is_ours else self._measure_runtime)(verdict, first)

    def _measure_runtime(self, verdict: GraphVerdict, ours: Sequence[Tensor]) -> None:
        """It computes other models in ordinary floating point."""
        try:
            # Its rewrites move an 8-bit model's outputs by a tenth, which would look like our error.
            verdict.runtime_error = distance(ours, runtime_session(self.path, optimised=False)(self.feeds))
        except Exception as error:  # its errors have no common base class
            verdict.runtime_note = _runtime_note(error)

    def _match_runtime(self, verdict: GraphVerdict, ours: Sequence[Tensor]) -> None:
        """It must give our own export's bytes in every output, also when the `present`s are fed back."""
        session = cache(partial(export_session, self.path))
        for name, cached in RUNS.items():
            start = time.perf_counter()
            try:
                stock = run_in_steps(session(), self.feeds, ["logits"], cached)
                verdict.runtime_error = max(verdict.runtime_error or 0.0, distance(ours, stock))
            except Exception as error:
                verdict.runtime_note = _runtime_note(error)
                verdict.problems.append(verdict.runtime_note)
                return
            seconds = time.perf_counter() - start
            verdict.runs.append(Run(name, "cpu", onnxruntime.__version__, self.output_hash(stock), seconds))
            if get_hash(stock) != get_hash(list(ours)):
                verdict.problems.append(f"{name} on cpu differs from the reference")


def verify_onnx(
    path: str | Path,
    *,
    inputs: str | Path | None = None,
    tokens: int | None = None,
    seed: int = 0,
    devices: Sequence[str] | None = None,
    expect: str | None = None,
    replay: GraphReceipt | None = None,
    receipt: Path | None = None,
    status: Status = lambda _: None,
) -> GraphVerdict:
    """`inputs` is a .npz or .safetensors file; without it they are seeded. `receipt` is written if all is well."""
    check_tokens(tokens)
    expect = expected_hash(expect)
    if replay and (replay.seeded is None) == (inputs is None):
        raise BadInput(
            "pass the receipt's --inputs" if inputs is None else "the receipt's inputs are seeded, not a file"
        )
    seeded = (replay and replay.seeded) or {"seed": seed, "tokens": tokens or SEEDED_TOKENS}
    devices = choose_devices(devices, Ranks(), need_kernels=False)
    status("loading")
    module = from_onnx(path := model_file(path))
    verdict = GraphVerdict(model_hash=get_hash(module), not_compared=["software", "hardware"] if replay else [])
    if is_our_export(module.skeleton) and (change := changed_interface(module.skeleton)):
        verdict.problems.append(f"{path} is a samebits export that has been changed: {change}")
        verdict.differs = "model" if replay else None
        return verdict
    subject = _Subject(path, module, None if inputs is None else Path(inputs), seeded["tokens"], seeded["seed"])
    verdict.input_hash = subject.input_hash
    for what in ("model", "input") if replay else ():
        if (theirs := getattr(replay, f"{what}_hash")) != getattr(verdict, f"{what}_hash"):
            verdict.problems, verdict.differs = [f"the {what} differs: the receipt is for {theirs}"], what
            return verdict

    every = list(ways(devices))
    subject.run_everything(verdict, every, status)
    if expect is not None and verdict.output_hash != expect:
        verdict.problems.append(f"the output hash is not the expected '{expect}'")
    if replay or (receipt and verdict.ok):
        status("hashing each node")
        nodes = every[0].node_hashes(subject.module, subject.feeds)
        if replay and (replay.output_hash, replay.nodes) != (verdict.output_hash, nodes):
            verdict.differs = "computation"
            verdict.problems.append(_replay_problem(replay, module, nodes))
        if receipt and verdict.ok:
            hashes = str(verdict.model_hash), subject.input_hash, str(verdict.output_hash)
            GraphReceipt(*hashes, seeded if inputs is None else None, nodes).write(receipt)
    return verdict
