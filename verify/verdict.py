"""Runs a model every way there is, and says whether the bytes agree."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import tee
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..convert.assemble import named_tensors
from ..convert.base import BaseModel
from ..convert.config import check_context
from ..convert.conversion import locate_factors
from ..convert.hf import build_model, load_model
from ..convert.hub import load_tokenizer
from ..convert.layers import LayerReport
from ..convert.onnx import export_onnx, find_difference, onnx_path
from ..convert.streaming import stream_model
from ..convert.texts import token_ids
from ..sparse_ops import BadInput, Damaged, arithmetic
from ..sparse_ops.ranks import Ranks, join_ranks
from . import inputs
from .hashes import get_hash
from .layer_hashes import layer_hashes
from .memory import release_memory
from .onnx_runners import onnx_runners
from .options import check_tokens, expected_hash
from .parting import Parting, find_parting
from .quality import Agreement, agreement, stock_model
from .receipts import Receipt
from .runners import Runner, choose_devices, reference_runner, torch_runners
from .summary import summarise_layers

Status = Callable[[str], None]


@dataclass(frozen=True)
class Run:
    runner: str
    device: str
    kernel: str
    hash: str | None  # None if it failed
    seconds: float


@dataclass
class Verdict:
    world_size: int = 1
    model_hash: str | None = None
    input_hash: str | None = None
    output_hash: str | None = None  # the dense reference's
    prompt: str | None = None
    runs: list[Run] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    partings: list[Parting] = field(default_factory=list)
    differs: str | None = None  # from a receipt: model, input or computation
    not_compared: list[str] = field(default_factory=list)  # the parts of a receipt that no replay can check
    quality: Agreement | None = None
    layers: list[LayerReport] = field(default_factory=list)
    receipt: Receipt | None = None
    reproducer: Path | None = None  # where one would go

    @property
    def ok(self) -> bool:
        return bool(self.runs) and not self.problems

    def as_json(self) -> dict[str, Any]:
        bulky = ("layers", "receipt", "reproducer")
        return {"ok": self.ok} | {key: value for key, value in asdict(self).items() if key not in bulky}

    def take_input(self, ids: Tensor, prompt: str | None) -> Tensor:
        self.input_hash, self.prompt = get_hash(ids), prompt
        return ids

    def _judge(self, model: SamebitsForCausalLM, runner: Runner, ids: Tensor, logits: Tensor, digest: str) -> None:
        label, self.output_hash = f"{runner.name} on {runner.device}", self.output_hash or digest
        if not logits.isfinite().all():
            self.problems.append(f"{label} gave NaN or infinity, which runtimes need not spread alike")
        if digest != self.output_hash:
            self.problems.append(f"{label} differs from the dense reference")
            path, count = self.reproducer, len(self.partings)
            numbered = path.with_stem(f"{path.stem}-{count + 1}") if path and count else path
            self.partings.append(find_parting(model, runner, ids, logits, numbered))

    def add_runs(self, model: SamebitsForCausalLM, runners: Iterable[Runner], ids: Tensor, status: Status) -> None:
        for runner in runners:
            status(runner.name)
            start = time.perf_counter()
            try:
                logits, kernel = runner.run(ids)
            except Exception as error:  # a run that did not happen is a failure, and the others still tell something
                if isinstance(error, BadInput) or model.ranks.size > 1:  # the ranks would be out of step
                    raise
                self.problems.append(f"{runner.name} on {runner.device} failed: {type(error).__name__}: {error}")
                self.runs.append(Run(runner.name, runner.device, "did not run", None, time.perf_counter() - start))
            else:
                digest = get_hash(logits)
                self.runs.append(Run(runner.name, runner.device, kernel, digest, time.perf_counter() - start))
                self._judge(model, runner, ids, logits, digest)

    def run_onnx(
        self, checkpoint: str | Path, ranks: Ranks, ids: Tensor, onnx: str | Path | None, status: Status
    ) -> None:
        """Without `onnx` it exports to a temporary folder, unless the model needed several ranks."""
        if ranks.rank or (ranks.size > 1 and onnx is None):
            return
        release_memory()  # the caller's model, to make room for ONNX Runtime's
        model, exported = stream_model(checkpoint), None if onnx is None else onnx_path(onnx)
        with ExitStack() as temporary:
            status("exporting to ONNX" if exported is None else "comparing the ONNX file with the checkpoint")
            if exported is None:
                exported = export_onnx(model, temporary.enter_context(TemporaryDirectory(prefix="samebits-")))
            elif difference := find_difference(exported, model):
                self.problems.append(f"{exported} is not the export of this checkpoint: {difference}")
            self.add_runs(model, onnx_runners(model, exported), ids, status)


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


def _check_sources(
    verdict: Verdict,
    model: SamebitsForCausalLM,
    base: BaseModel,
    tensors_path: str | Path | None,
    ids: Tensor,
    status: Status,
) -> None:
    status("rebuilding from the sources")
    rebuilt = build_model(base, tensors_path, model.model.embed_tokens.matrix.bits)
    a, b = ({name: get_hash(x) for name, x in named_tensors(one).items()} for one in (model, rebuilt))
    if name := min((name for name in a | b if a.get(name) != b.get(name)), default=None):
        verdict.problems.append(f"the checkpoint is not what the sources convert to: {name} differs")
    if rebuilt.config.vocab_size != model.config.vocab_size:
        return
    verdict.add_runs(model, [reference_runner(rebuilt, name="dense reference, from the sources")], ids, status)
    del rebuilt
    status("stock float32 transformers")
    stock = stock_model(base, locate_factors(base, tensors_path))
    verdict.quality = agreement(
        model(ids.to(model.device), use_cache=False).logits.cpu(), stock(ids, use_cache=False).logits
    )


def _input(
    checkpoint: str | Path, config: Any, prompt: str | Iterable[str] | None, tokens: int | None, seed: int
) -> tuple[Tensor, str | None]:
    """The ids, and the prompt if they are all of it."""
    if prompt is None:
        check_context(config, tokens := tokens or inputs.SEEDED_TOKENS)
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
    if tensors_path is not None and base_model is None:
        raise BadInput("--tensors_path needs --base_model")
    ranks = join_ranks() if tensor_parallel else Ranks()
    devices = choose_devices(devices, ranks)
    base = ranks.together(lambda: BaseModel.open(base_model) if base_model is not None and ranks.rank == 0 else None)
    ranks.from_first(lambda: onnx is None or onnx_path(onnx))  # a wrong path is an error before the long part
    verdict, model = open_checkpoint(checkpoint, devices[0], ranks, reproducer, status)
    if model is None:
        return verdict
    choose = partial(_input, checkpoint, model.config, prompt, tokens, seed)
    ids = verdict.take_input(*ranks.from_first(choose))

    verdict.add_runs(model, torch_runners(model, devices), ids, status)
    status("hashing each layer")
    layers = layer_hashes(model, ids) if ranks.from_first(lambda: with_receipt) else {}
    if base is not None:
        whole = model if ranks.size == 1 else load_model(checkpoint)
        _check_sources(verdict, whole, base, tensors_path, ids, status)
        del whole
    del model
    verdict.run_onnx(checkpoint, ranks, ids, onnx, status)
    if expect is not None and verdict.output_hash != expect:
        verdict.problems.append(f"the output hash is not the expected '{expect}'")
    if with_receipt and verdict.ok:
        model_hash, input_hash, output_hash = map(str, (verdict.model_hash, verdict.input_hash, verdict.output_hash))
        verdict.receipt = Receipt(model_hash, ids[0].tolist(), input_hash, output_hash, layers, verdict.prompt)
    return verdict
