"""Receipts: what was computed, from what and where, as JSON that anyone can replay."""

import platform
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import NoneType
from typing import Any, Self

import torch

from ...convert.receipts import CHECKPOINT, GRAPH, check_fields, read_receipt, write_receipt
from ...sparse_ops import BadInput, Sampler, instruction_sets
from ...sparse_ops.errors import about
from ...sparse_ops.general import arithmetic as general
from ..bench.timing import processor
from ..hashes import get_hash
from ..inputs import check_tokens

PACKAGES = ("samebits", "torch", "transformers", "onnxruntime", "numpy", "scipy")


COMMON = {"model_hash": str, "input_hash": str, "output_hash": str, "software": dict, "hardware": dict}
VERIFICATION = {"input_ids": list, "layers": dict, "prompt": str | None, "chat": bool}
RESULT = {"sampling": dict, "new_tokens": list, "text": str, "seconds": int | float}
SAMPLING = {"temperature": int | float, "top_k": int, "top_p": int | float, "seed": int}


def release(software: Any) -> str:
    """Of the samebits that wrote a receipt."""
    return str(software.get("samebits", "")) if isinstance(software, dict) else ""


def _check_generation(content: dict[str, Any]) -> None:
    """As 0.1.0 wrote it. Today's are in generations.py."""
    check_fields(content, COMMON | VERIFICATION | RESULT | {"prompt": str}, "this generation")
    check_fields(content["sampling"], SAMPLING, "its 'sampling'")
    with about("its 'sampling' is not valid"):
        Sampler(**content["sampling"])


def check_ids(content: dict[str, Any]) -> None:
    for key in ("input_ids", "new_tokens"):
        if (ids := content[key]) is not None and not (ids and all(type(x) is int and 0 <= x < 2**31 for x in ids)):
            raise BadInput(f"its '{key}' is not a list of token ids")


def _check_verification(content: dict[str, Any]) -> None:
    if key := next((key for key in ("chat", *RESULT) if content.get(key)), None):
        raise BadInput(f"it has a '{key}', which only a generation has, but no 'new_tokens'")
    check_fields(content, COMMON | VERIFICATION | dict.fromkeys(RESULT, NoneType))


@cache
def _versions(*packages: str) -> dict[str, str]:
    return {name: version(name) for name in packages}


def software_here(*more: str) -> dict[str, str]:
    return {"python": platform.python_version()} | _versions(*PACKAGES, *more)


def hardware_here() -> dict[str, Any]:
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
    software: dict[str, str] = field(default_factory=software_here)
    hardware: dict[str, Any] = field(default_factory=hardware_here)

    def write(self, path: Path) -> None:
        write_receipt(path, CHECKPOINT, asdict(self))

    @classmethod
    def read(cls, path: str | Path) -> Self:
        content = read_receipt(Path(path), CHECKPOINT)
        with about(path):
            (_check_verification if content.get("new_tokens") is None else _check_generation)(content)
            check_ids(content)
        return cls(**content)


@dataclass(frozen=True)
class GraphReceipt:
    model_hash: str
    input_hash: str
    output_hash: str
    seeded: dict[str, int] | None  # `seed` and `tokens`, unless the inputs came from a file
    nodes: dict[str, str]  # the hash of each one's outputs, in order
    software: dict[str, str] = field(default_factory=software_here)
    hardware: dict[str, Any] = field(default_factory=hardware_here)
    general_arithmetic_version: int = general.VERSION

    def write(self, path: Path) -> None:
        write_receipt(path, GRAPH, asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_receipt(path, GRAPH)
        with about(path):
            check_fields(content, COMMON | {"seeded": dict | None, "nodes": dict, "general_arithmetic_version": int})
            if content["seeded"] is not None:
                check_fields(content["seeded"], {"seed": int, "tokens": int}, "its 'seeded'")
                check_tokens(content["seeded"]["tokens"], "its count of seeded tokens")
        return cls(**content)


def generation_layers(depth: int) -> list[str]:
    return ["model.embed_tokens", *(f"model.layers.{index}" for index in range(depth)), "model.norm"]


def generation_hash(tokens: list[int], logit_hashes: list[str]) -> str:
    """Of the new tokens, and the hash of the logits [vocabulary] from which each was chosen."""
    return get_hash({"tokens": torch.tensor(tokens), "logits": logit_hashes})
