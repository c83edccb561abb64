"""Receipts: what was computed, from what and where, as JSON that anyone can replay."""

import json
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..convert import SamebitsForCausalLM
from ..convert.hub import read_json
from ..convert.versions import read_versions
from ..sparse_ops import BadInput, Sampler, arithmetic, instruction_sets
from ..sparse_ops.errors import about
from ..sparse_ops.general import arithmetic as general
from .bench.timing import processor
from .generation import Generation
from .hashes import get_hash
from .tracing import tracing

VERSION = 1
PACKAGES = ("samebits", "torch", "transformers", "onnxruntime", "numpy", "scipy")


class Layout(NamedTuple):
    subject: str
    version_key: str  # which also tells the two kinds of receipt apart
    version: int
    fields: dict[str, Any]  # and their types


COMMON = {"model_hash": str, "input_hash": str, "output_hash": str, "software": dict, "hardware": dict}
PROMPT = {"input_ids": list, "layers": dict, "prompt": str | None, "chat": bool}
GENERATION = {"sampling": dict | None, "new_tokens": list | None, "text": str | None, "seconds": int | float | None}
LLAMA = Layout("a checkpoint", "arithmetic_version", arithmetic.VERSION, COMMON | PROMPT | GENERATION)
GRAPH = Layout(
    "an ONNX model", "general_arithmetic_version", general.VERSION, COMMON | {"seeded": dict | None, "nodes": dict}
)


def _write(path: Path, layout: Layout, fields: dict[str, Any]) -> None:
    content = {"receipt_version": VERSION, layout.version_key: layout.version} | fields
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def _read(path: Path, layout: Layout) -> dict[str, Any]:
    content = read_json(path)
    if content.get("receipt_version", VERSION) == VERSION and layout.version_key not in content:
        raise BadInput(f"{path} is not the receipt of {layout.subject}")
    with about(path):
        read_versions(content, {"receipt_version": VERSION, layout.version_key: layout.version})
    for key, kind in layout.fields.items():
        if key not in content or not isinstance(content[key], kind):
            raise BadInput(f"{path}: its '{key}' is missing or of the wrong type")
    return {key: content[key] for key in layout.fields}


def _software() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}


def _hardware() -> dict[str, Any]:
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return {
        "machine": platform.machine(),
        "processor": processor(),
        "instruction_sets": instruction_sets(),
        "gpus": gpus,
    }


@dataclass(frozen=True)
class Receipt:
    model_hash: str
    input_ids: list[int]
    input_hash: str
    output_hash: str
    layers: dict[str, str]  # each module's output hash, in the order in which they finish
    prompt: str | None = None  # if the ids are the whole of it
    chat: bool = False
    sampling: dict[str, Any] | None = None  # this and the next three are a generation's
    new_tokens: list[int] | None = None
    text: str | None = None
    seconds: float | None = None
    software: dict[str, str] = field(default_factory=_software)
    hardware: dict[str, Any] = field(default_factory=_hardware)

    def write(self, path: Path) -> None:
        _write(path, LLAMA, asdict(self))

    @classmethod
    def read(cls, path: str | Path) -> Self:
        content = _read(Path(path), LLAMA)
        receipt = cls(**content)
        if (receipt.sampling is None) != (receipt.new_tokens is None):
            raise BadInput(f"{path}: it must have both 'sampling' and 'new_tokens', or neither")
        for key in ("input_ids", "new_tokens"):
            if content[key] is not None and not (
                content[key] and all(type(x) is int and 0 <= x < 2**31 for x in content[key])
            ):
                raise BadInput(f"{path}: its '{key}' is not a list of token ids")
        try:
            Sampler(**receipt.sampling or {})
        except (TypeError, BadInput) as error:
            raise BadInput(f"{path}: its 'sampling' is not valid: {error}") from error
        return receipt


@dataclass(frozen=True)
class GraphReceipt:
    model_hash: str
    input_hash: str
    output_hash: str
    seeded: dict[str, int] | None  # `seed` and `tokens`, unless the inputs came from a file
    nodes: dict[str, str]  # the hash of each one's outputs, in order
    software: dict[str, str] = field(default_factory=_software)
    hardware: dict[str, Any] = field(default_factory=_hardware)

    def write(self, path: Path) -> None:
        _write(path, GRAPH, asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        receipt = cls(**_read(path, GRAPH))
        if (given := receipt.seeded) is not None and not (
            {key: type(x) for key, x in given.items()} == {"seed": int, "tokens": int} and given["tokens"] > 0
        ):
            raise BadInput(f"{path}: its 'seeded' is not a seed and a count of tokens")
        return receipt


def block_names(model: SamebitsForCausalLM) -> list[str]:
    return ["model.embed_tokens", *(f"model.layers.{i}" for i in range(len(model.model.layers))), "model.norm"]


def generation_hash(tokens: list[int], logit_hashes: list[str]) -> str:
    """Of the new tokens, and the hash of the logits [vocabulary] from which each was chosen."""
    return get_hash({"tokens": torch.tensor(tokens), "logits": logit_hashes})


def prefill(
    model: SamebitsForCausalLM, ids: list[int], tokens: list[int], names: list[str]
) -> tuple[Tensor, dict[str, str]]:
    """A whole generation in one pass: the logits [tokens, vocabulary], and the hashes of the named modules."""
    with tracing(model, get_hash, names) as layers:
        whole = torch.tensor([ids + tokens[:-1]], device=model.device)
        logits = model(whole, use_cache=False, logits_to_keep=len(tokens)).logits[0]
    return logits.cpu(), layers


def generation_receipt(
    model: SamebitsForCausalLM,
    tokenizer: Any,
    prompt: str,
    chat: bool,
    ids: Tensor,
    sampler: Sampler,
    result: Generation,
) -> Receipt:
    """The output hash is of the logits as they were decoded. The layers' hashes come from a prefill afterwards."""
    _, layers = prefill(model, ids[0].tolist(), result.tokens, block_names(model))
    output_hash, text = (
        generation_hash(result.tokens, result.logit_hashes),
        tokenizer.decode(result.tokens, skip_special_tokens=True),
    )
    inputs = get_hash(model), ids[0].tolist(), get_hash(ids)
    return Receipt(
        *inputs, output_hash, layers, prompt, chat, asdict(sampler), result.tokens, text, round(result.seconds, 3)
    )
