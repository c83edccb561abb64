"""Verifies a checkpoint: on our kernels, against its sources, and as an export in ONNX Runtime."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import tee
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..convert.checkpoint.assemble import named_tensors
from ..convert.checkpoint.layout import architecture, check_context, context_limit, old_window
from ..convert.hf import build_model, load_model
from ..convert.hf.streaming import stream_model
from ..convert.hub import load_tokenizer
from ..convert.onnx import find_difference, onnx_path
from ..convert.onnx.export.building import Layout
from ..convert.onnx.export.files import MODEL, write_graph
from ..convert.sources import open_source
from ..convert.sources.base import BaseModel
from ..convert.sources.factors import with_factors
from ..convert.text.tokens import token_ids
from ..sparse_ops import BadInput, Damaged, arithmetic
from ..sparse_ops.backends.table import REFERENCE
from ..sparse_ops.formats import Int8
from ..sparse_ops.model.modules import Weighted
from ..sparse_ops.parallel.ranks import Ranks, join_ranks
from . import inputs
from .divergence import find_divergence
from .hashes import get_hash
from .inputs import check_tokens, expected_hash
from .memory import release_memory
from .quality import agreement
from .quality.stock import stock_model
from .receipts.kinds import Receipt
from .receipts.layer_hashes import layer_hashes
from .report.summary import summarise_layers
from .runners import Outputs, Runner, choose_devices, model_runner, model_runners
from .runtime import export_runners
from .verdict import Status, Subject, Verdict


def add_model_runs(
    verdict: Verdict, model: SamebitsForCausalLM, runners: Iterable[Runner], ids: Tensor, status: Status
) -> None:
    def locate(runner: Runner, outputs: Outputs) -> str:
        path, count = verdict.reproducer, len(verdict.divergences)
        numbered = path.with_stem(f"{path.stem}-{count + 1}") if path and count else path
        verdict.divergences.append(find_divergence(model, runner, ids, outputs[0], numbered))
        return ""

    verdict.add_runs(Subject(ids, locate, is_shared=model.ranks.size > 1), runners, status)


def add_export_runs(
    verdict: Verdict, checkpoint: str | Path, ranks: Ranks, ids: Tensor, onnx: str | Path | None, status: Status
) -> None:
    """Without `onnx` it exports to a temporary folder, unless the model needed several ranks."""
    if ranks.rank or (ranks.size > 1 and onnx is None):
        return
    release_memory()  # the caller's model, to make room for ONNX Runtime's
    model, exported = stream_model(checkpoint), None if onnx is None else onnx_path(onnx)
    with ExitStack() as temporary:
        status("exporting to ONNX" if exported is None else "comparing the ONNX file with the checkpoint")
        if exported is None:
            exported = Path(temporary.enter_context(TemporaryDirectory(prefix="samebits-")), MODEL)
            write_graph(model, exported, Layout(packed=False))  # which a session opens in less time and memory
        elif difference := find_difference(exported, model):
            verdict.problems.append(f"{exported} is not the export of this checkpoint: {difference}")
        add_model_runs(verdict, model, export_runners(exported, model), ids, status)


def open_checkpoint(
    checkpoint: str | Path, device: str, ranks: Ranks, reproducer: Path | None, status: Status
) -> tuple[Verdict, SamebitsForCausalLM | None]:
    """A damaged one gives a failed verdict, and no model."""
    status("loading")
    try:
        model = load_model(checkpoint, device, tensor_parallel=ranks.size > 1)
    except Damaged as error:
        return Verdict(ranks.size, problems=[str(error)]), None
    layers, reproducer = summarise_layers(model, Path(checkpoint)), reproducer if ranks.rank == 0 else None
    return Verdict(ranks.size, get_hash(model), layers=layers, reproducer=reproducer), model


def _is_near(matrix: Int8, weight: Tensor) -> bool:
    """Whether it is closer to the weight than zero is. The columns count as they did in fitting."""
    if weight.shape != (matrix.rows, matrix.columns):
        return False
    error, size = (
        float((x / matrix.column_scales.float()).double().norm()) for x in (matrix.floats() - weight, weight)
    )
    return error <= size + arithmetic.PEAK_FLOOR  # below which weights are zeros


def _check_sources(verdict: Verdict, model: SamebitsForCausalLM, base: BaseModel, ids: Tensor, status: Status) -> None:
    """`quantize` does not repeat from machine to machine, so its layers are only held near the base model's."""
    status("rebuilding from the sources")
    base = base.like(model.config)
    matrices = {name: x.matrices()[0].packed for name, x in model.named_modules() if isinstance(x, Weighted)}
    shapes = base.architecture.layers()
    fitted = {name: x.stored_on("cpu") for name, x in matrices.items() if isinstance(x, Int8) and name in shapes}
    if name := next((name for name, x in fitted.items() if not _is_near(x, base.dense(name, *shapes[name][:2]))), None):
        verdict.problems.append(f"the checkpoint was not quantized from this base model: {name} is far from its weight")
        return
    source = base.with_layers({name: partial(lambda x, *_: x, x) for name, x in fitted.items()})
    if old_window(model.config) and (window := getattr(base.config, "window", None)) == old_window(model.config):
        source.config = copy.copy(base.config)  # as 0.1.0 converted it
        source.config.window, source.config.context_limit = None, window
        source.architecture = architecture(source.config)
    rebuilt = build_model(source, like=matrices)
    a, b = ({name: get_hash(x) for name, x in named_tensors(one).items()} for one in (model, rebuilt))
    if name := min((name for name in a | b if a.get(name) != b.get(name)), default=None):
        verdict.problems.append(f"the checkpoint is not what the sources convert to: {name} differs")
    if rebuilt.config.vocab_size != model.config.vocab_size:
        return
    entry = REFERENCE._replace(name=f"dense reference, from the sources{' but for the codes' * bool(fitted)}")
    add_model_runs(verdict, model, [model_runner(rebuilt, entry)], ids, status)
    del rebuilt
    status("stock float32 transformers")
    stock = stock_model(base)
    verdict.quality = agreement(model.logits(ids).cpu(), stock(ids, use_cache=False).logits)


def _input(
    checkpoint: str | Path, config: Any, prompt: str | Iterable[str] | None, tokens: int | None, seed: int
) -> tuple[Tensor, str | None]:
    """The ids, and the prompt if they are all of it."""
    if prompt is None:
        check_context(config, tokens := tokens or min(inputs.SEEDED_TOKENS, context_limit(config)))
        return inputs.seeded_ids(config.vocab_size, tokens, seed), None
    pieces, again = tee([prompt] if isinstance(prompt, str) else prompt)
    found = token_ids(load_tokenizer(checkpoint), pieces, (tokens or arithmetic.MAX_KEYS) + 1)
    if not len(ids := found[:tokens]):
        raise BadInput("the text is empty")
    check_context(config, len(ids))
    return ids[None], "".join(again) if len(ids) == len(found) else None


def verify_checkpoint(
    checkpoint: str | Path,
    *,
    devices: Sequence[str] | None = None,
    tensor_parallel: bool = False,
    onnx: str | Path | None = None,
    prompt: str | Iterable[str] | None = None,
    tokens: int | None = None,
    seed: int = 0,
    expect: str | None = None,
    base_model: str | Path | None = None,
    tensors_path: str | Path | None = None,
    adapter: str | Path | None = None,
    with_receipt: bool = False,
    reproducer: Path | None = None,
    status: Status = lambda _: None,
) -> Verdict:
    """`tokens` cuts the prompt short, or counts the seeded ids. A prompt in pieces is read only as far as needed.

    With `tensor_parallel`, rank 0 has the verdict.
    """
    check_tokens(tokens)
    expect = expected_hash(expect)
    if prompt is not None and seed:
        raise BadInput("a seed does not go with a prompt")
    if base_model is None and (tensors_path, adapter) != (None, None):
        raise BadInput(f"{'--adapter' if tensors_path is None else '--tensors_path'} needs --base_model")
    ranks = join_ranks() if tensor_parallel else Ranks()
    devices = choose_devices(devices, ranks)
    source = None if ranks.rank else base_model
    base = ranks.together(lambda: None if source is None else with_factors(open_source(source, adapter), tensors_path))
    ranks.from_first(lambda: onnx is None or onnx_path(onnx))  # a wrong path is an error before the long part
    verdict, model = open_checkpoint(checkpoint, devices[0], ranks, reproducer, status)
    if model is None:
        return verdict
    choose = partial(_input, checkpoint, model.config, prompt, tokens, seed)
    ids, verdict.prompt = ranks.from_first(choose)
    verdict.input_hash = get_hash(ids)

    add_model_runs(verdict, model, model_runners(model, devices), ids, status)
    status("hashing each layer")
    layers = layer_hashes(model, ids) if ranks.from_first(lambda: with_receipt) else {}
    if base is not None:
        whole = model if ranks.size == 1 else load_model(checkpoint)
        _check_sources(verdict, whole, base, ids, status)
        del whole
    del model
    add_export_runs(verdict, checkpoint, ranks, ids, onnx, status)
    verdict.expect(expect)
    if with_receipt and verdict.ok:
        model_hash, input_hash, output_hash = map(str, (verdict.model_hash, verdict.input_hash, verdict.output_hash))
        verdict.receipt = Receipt(model_hash, ids[0].tolist(), input_hash, output_hash, layers, verdict.prompt)
    return verdict
