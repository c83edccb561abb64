"""Receipts: what was computed, from what and where, as JSON that anyone can replay."""

import platform
from dataclasses import asdict, dataclass, field
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from types import NoneType
from typing import Any, Self

import torch

from ...convert import SamebitsForCausalLM
from ...convert.hf.generation import Generation
from ...convert.receipts import CHECKPOINT, GRAPH, check_fields, read_receipt, write_receipt
from ...convert.text.prompts import DATE_FORMAT, Prompt
from ...sparse_ops import BadInput, Sampler, instruction_sets
from ...sparse_ops.errors import about
from ..bench.timing import processor
from ..hashes import get_hash
from ..inputs import check_tokens
from .layer_hashes import prefill

PACKAGES = ("samebits", "torch", "transformers", "onnxruntime", "numpy", "scipy")


COMMON = {"model_hash": str, "input_hash": str, "output_hash": str, "software": dict, "hardware": dict}
VERIFICATION = {"input_ids": list, "layers": dict, "prompt": str | None, "chat": bool}
RESULT = {"sampling": dict, "new_tokens": list, "text": str, "seconds": int | float}
SAMPLING = {"temperature": int | float, "top_k": int, "top_p": int | float, "seed": int}
SINCE_FIRST_RELEASE = {"max_new_tokens": int, "date": str | None}  # a generation's


def release(software: Any) -> str:
    """Of the samebits that wrote a receipt."""
    return str(software.get("samebits", "")) if isinstance(software, dict) else ""


def _check_generation(content: dict[str, Any]) -> None:
    later = SINCE_FIRST_RELEASE if content.keys() & SINCE_FIRST_RELEASE.keys() else {}
    check_fields(content, COMMON | VERIFICATION | RESULT | later | {"prompt": str}, "this generation")
    check_fields(content["sampling"], SAMPLING, "its 'sampling'")
    with about("its 'sampling' is not valid"):
        Sampler(**content["sampling"])
    if later and len(content["new_tokens"]) > content["max_new_tokens"]:
        raise BadInput("it has more 'new_tokens' than its 'max_new_tokens'")
    if (date := content.get("date")) is not None:
        try:
            datetime.strptime(date, DATE_FORMAT)
        except ValueError as error:
            raise BadInput(f"its 'date' is not a date and time: {error}") from error


def _check_verification(content: dict[str, Any]) -> None:
    if key := next((key for key in ("chat", *RESULT) if content.get(key)), None):
        raise BadInput(f"it has a '{key}', which only a generation has, but no 'new_tokens'")
    check_fields(content, COMMON | VERIFICATION | dict.fromkeys(RESULT, NoneType))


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
    sampling: dict[str, Any] | None = None  # this and the next five are a generation's
    new_tokens: list[int] | None = None
    text: str | None = None
    seconds: float | None = None
    max_new_tokens: int | None = None  # None in 0.1.0's
    date: str | None = None  # if the chat template reads it
    software: dict[str, str] = field(default_factory=_software)
    hardware: dict[str, Any] = field(default_factory=_hardware)

    def write(self, path: Path) -> None:
        absent = SINCE_FIRST_RELEASE if self.max_new_tokens is None else ()
        write_receipt(path, CHECKPOINT, {key: value for key, value in asdict(self).items() if key not in absent})

    @classmethod
    def read(cls, path: str | Path) -> Self:
        content = read_receipt(Path(path), CHECKPOINT)
        with about(path):
            (_check_verification if content.get("new_tokens") is None else _check_generation)(content)
            for key in ("input_ids", "new_tokens"):
                if (ids := content[key]) is not None and not (
                    ids and all(type(x) is int and 0 <= x < 2**31 for x in ids)
                ):
                    raise BadInput(f"its '{key}' is not a list of token ids")
        return cls(**content)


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
        write_receipt(path, GRAPH, asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        content = read_receipt(path, GRAPH)
        with about(path):
            check_fields(content, COMMON | {"seeded": dict | None, "nodes": dict})
            if content["seeded"] is not None:
                check_fields(content["seeded"], {"seed": int, "tokens": int}, "its 'seeded'")
                check_tokens(content["seeded"]["tokens"], "its count of seeded tokens")
        return cls(**content)


def generation_hash(tokens: list[int], logit_hashes: list[str]) -> str:
    """Of the new tokens, and the hash of the logits [vocabulary] from which each was chosen."""
    return get_hash({"tokens": torch.tensor(tokens), "logits": logit_hashes})


def generation_receipt(
    model: SamebitsForCausalLM,
    tokenizer: Any,
    prompt: Prompt,
    sampler: Sampler,
    max_new_tokens: int,
    result: Generation,
) -> Receipt:
    """The output hash is of the logits as they were decoded. The layers' hashes come from a prefill afterwards."""
    return Receipt(
        model_hash=get_hash(model),
        input_ids=prompt.ids,
        input_hash=get_hash(torch.tensor([prompt.ids])),
        output_hash=generation_hash(result.tokens, result.logit_hashes),
        layers=prefill(model, prompt.ids, result.tokens)[1],
        prompt=prompt.text,
        chat=prompt.chat,
        sampling=asdict(sampler),
        new_tokens=result.tokens,
        text=tokenizer.decode(result.tokens, skip_special_tokens=True),
        seconds=round(result.seconds, 3),
        max_new_tokens=max_new_tokens,
        date=prompt.date,
    )
