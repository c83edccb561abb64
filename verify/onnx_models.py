"""Verifies an ONNX model, and says how far stock ONNX Runtime is from it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..convert.onnx.export.interface import changed_interface
from ..convert.onnx.importer.corrections import corrected_since
from ..convert.onnx.importer.importing import OnnxModule, from_onnx, model_file
from ..convert.onnx.importer.nodes import Node
from ..convert.onnx.importer.recognition import is_our_export
from ..sparse_ops import BadInput
from ..sparse_ops.backends.table import BACKENDS, Entry, fastest
from ..sparse_ops.general.randomness import restart_stream
from ..sparse_ops.general.versions import general_version
from ..sparse_ops.parallel.ranks import Ranks
from .feeds import read_feeds, seeded_feeds
from .hashes import get_hash
from .inputs import SEEDED_TOKENS, check_tokens, expected_hash
from .receipts.kinds import GraphReceipt, release
from .runners import Outputs, Runner, backend_runner, choose_devices
from .runtime import Feeds, export_runners, open_session, run_session
from .verdict import Status, Subject, Verdict


def _label(node: Node) -> str:
    return f"{node.op_type} '{node.outputs[0]}'"


def _runner(module: OnnxModule, entry: Entry, device: str, thread_count: int | None = None) -> Runner:
    @torch.no_grad()
    def compute(feeds: Feeds) -> Outputs:
        restart_stream(0)  # for a Dropout in training mode
        return tuple(y.cpu() for y in module.to(device).run({name: x.to(device) for name, x in feeds.items()}))

    def watch(call: Callable[[], Any]) -> dict[str, str]:
        hashes: dict[str, str] = {}
        with ExitStack() as hooks:
            for node in module.graph:
                hooks.enter_context(node.register_forward_hook(lambda x, _, y: hashes.update({_label(x): get_hash(y)})))
            call()
        return hashes

    return backend_runner(entry._replace(name=entry.name.removeprefix("dense ")), device, compute, watch, thread_count)


def graph_runners(module: OnnxModule, devices: Sequence[str]) -> Iterator[Runner]:
    """Version 1's sums have no native kernels, so there only the functions differ from the reference's."""
    for device in devices:
        yield from (_runner(module, entry, device) for entry in BACKENDS if entry.general and entry.runs_on(device))
        if device == "cpu":
            entry = fastest(device)._replace(name="native, other threads")
            yield _runner(module, entry, device, 3 if torch.get_num_threads() == 1 else 1)


def distance(ours: Sequence[Tensor], stock: Sequence[Tensor]) -> float:
    """The norm of the error over the norm of the outputs, where those are finite."""
    a, b = (
        torch.cat([y.detach().flatten().double() for y in outputs]).nan_to_num(0, 0, 0) for outputs in (ours, stock)
    )
    return float(a.dist(b) / b.norm().clamp(min=1e-300))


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


def _run_everything(
    verdict: Verdict, path: Path, module: OnnxModule, feeds: Feeds, runners: list[Runner], status: Status
) -> None:
    """Our own export is hashed as its checkpoint is, by its logits, and ONNX Runtime must give its bytes."""
    is_ours = is_our_export(module.skeleton)
    subject = Subject(
        feeds,
        lambda runner, _: _first_difference(runners[0].trace(feeds), runner.trace(feeds)),
        lambda outputs: get_hash(outputs[0] if is_ours or len(outputs) == 1 else outputs),
        may_be_infinite=True,
    )
    ours = verdict.add_runs(subject, runners[:1], status)
    verdict.add_runs(subject, runners[1:], status)
    if is_ours:
        stock = verdict.add_runs(subject, export_runners(path), status)
        verdict.runtime_error = distance(ours, stock) if ours and stock else None
    elif ours:
        status("ONNX Runtime")
        try:  # its rewrites move an 8-bit model's outputs by a tenth, which would look like our error
            verdict.runtime_error = distance(ours, run_session(open_session(path, optimised=False), feeds))
        except Exception as error:  # its errors have no common base class
            verdict.runtime_note = f"ONNX Runtime could not run it: {' '.join(str(error).split())}"


def verify_onnx(path: str | Path, *, replay: GraphReceipt | None = None, **options: Any) -> Verdict:
    """A replay computes in its receipt's version of the arithmetic."""
    with general_version(None if replay is None else replay.general_arithmetic_version):
        return _verify(path, replay, **options)


def _verify(
    path: str | Path,
    replay: GraphReceipt | None,
    *,
    inputs: str | Path | None = None,
    tokens: int | None = None,
    seed: int = 0,
    devices: Sequence[str] | None = None,
    expect: str | None = None,
    with_receipt: bool = False,
    status: Status = lambda _: None,
) -> Verdict:
    """`inputs` is a .npz or .safetensors file; without it they are seeded."""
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
    verdict = Verdict(model_hash=get_hash(module), not_compared=["software", "hardware"] if replay else [])
    if (is_ours := is_our_export(module.skeleton)) and (change := changed_interface(module.skeleton)):
        verdict.problems.append(f"{path} is a samebits export that has been changed: {change}")
        verdict.differs = "model" if replay else None
        return verdict
    batch = 1 if is_ours else 2
    feeds = (
        seeded_feeds(module, batch, seeded["tokens"], seeded["seed"]) if inputs is None else read_feeds(Path(inputs))
    )
    verdict.input_hash = get_hash(feeds["input_ids"] if is_ours and inputs is None else feeds)
    for what in ("model", "input") if replay else ():
        if (theirs := getattr(replay, f"{what}_hash")) != getattr(verdict, f"{what}_hash"):
            verdict.problems, verdict.differs = [f"the {what} differs: the receipt is for {theirs}"], what
            return verdict

    runners = list(graph_runners(module, devices))
    try:
        _run_everything(verdict, path, module, feeds, runners, status)
    except BadInput as error:
        hint = "; if seeded inputs do not suit this model, pass --inputs" if inputs is None else ""
        raise BadInput(f"{path}: {error}{hint}") from error
    verdict.expect(expect)
    if replay or (with_receipt and verdict.ok):
        status("hashing each node")
        nodes = runners[0].trace(feeds)
        if replay and (replay.output_hash, replay.nodes) != (verdict.output_hash, nodes):
            verdict.differs = "computation"
            verdict.problems.append(_replay_problem(replay, module, nodes))
        if with_receipt and verdict.ok:
            hashes = str(verdict.model_hash), verdict.input_hash, str(verdict.output_hash)
            verdict.receipt = GraphReceipt(*hashes, seeded if inputs is None else None, nodes)
    return verdict
