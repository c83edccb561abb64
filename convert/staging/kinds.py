"""The kinds of output folder, and how each is known by its content where it has no record, as 0.1.0's have none."""

import json
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from google.protobuf.message import DecodeError, Message
from safetensors import safe_open
from torch import Tensor

from ...sparse_ops import arithmetic
from ...sparse_ops.formats.dense import NARROW_BLOCK_NORM
from ..pickles import read_pickle

TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
SAVED_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", *TEMPLATES)
TOKENIZER = (*SAVED_TOKENIZER, "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json")
CONFIGS = ("config.json", "generation_config.json")
INDEX = "model.safetensors.index.json"
MODEL = (*CONFIGS, *TOKENIZER, "samebits.json", "model.safetensors", INDEX, "pytorch_model*.bin", "pytorch_model*.json")
GRAPH = ("model.onnx", "model.onnx.data")
SHARDS = f"samebits-{'[0-9]' * 5}.safetensors"
FACTORS = ("[0-9]*/*_proj", "[0-9]*/*_proj/[ab]", "[0-9]*/*_proj/[ab].pt")


@dataclass(frozen=True)
class Kind:
    name: str  # in its record's file name
    title: str
    parts: tuple[str, ...]  # patterns for the files that a reader would take for a part of such an output
    recognise: Callable[[Path], Iterable[Path]]  # the files that their content shows to be such an output's
    keeps: tuple[str, ...] = ()  # patterns for parts that stay, whoever wrote them
    claims: tuple[str, ...] = ()  # patterns for parts that are replaced, whoever wrote them


def matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """All but the folders."""
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return sorted(path for path in found if path.is_symlink() or not path.is_dir())


def shows(test: Callable[[Path], object], path: Path) -> bool:
    try:
        return path.is_file() and bool(test(path))
    except Exception:  # anyone's file, in any state
        return False


def _checkpoint(folder: Path) -> Iterator[Path]:
    def is_manifest(path: Path) -> bool:
        return all(re.fullmatch(r"samebits-\d+\.safetensors", x) for x in json.loads(path.read_bytes())["sha256"])

    def is_shard(path: Path) -> bool:
        return any(name.endswith((".values", ".scales", ".eps")) for name in safe_open(path, "pt").keys())  # noqa: SIM118

    manifest = folder / "samebits.json"
    if has_config := shows(lambda x: json.loads(x.read_bytes())["model_type"] == "samebits", folder / "config.json"):
        yield folder / "config.json"
    if shows(is_manifest, manifest):
        yield from (manifest, *(folder / shard for shard in json.loads(manifest.read_bytes())["sha256"]))
    elif has_config and manifest.exists():  # a damaged one
        yield from (manifest, *(x for x in folder.glob(SHARDS) if shows(is_shard, x)))
    if has_config and manifest.exists():
        yield from matching(folder, (*CONFIGS, *SAVED_TOKENIZER))
        if shows(lambda x: json.loads(x.read_bytes())["finetune_version"], folder / "finetune.json"):
            yield folder / "finetune.json"


def _read_graph(path: Path) -> Any:
    import onnx  # most commands never need it

    return onnx.load(path, format="protobuf", load_external_data=False)


def _locations(message: Message) -> Iterator[str]:
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        for part in ([value] if isinstance(value, Message) else value) if field.message_type else ():
            yield from _locations(part)


def external_data(model: Path) -> set[str]:
    """The files, from its folder, in which an ONNX model keeps tensors. Any other file has none."""
    try:
        return set(_locations(_read_graph(model)))
    except (DecodeError, OSError):
        return set()


def _onnx(folder: Path) -> list[Path]:
    def is_export(path: Path) -> bool:
        model = _read_graph(path)
        has_our_outputs = all(x.name == "logits" or x.name.startswith("present.") for x in model.graph.output)
        return model.producer_name == "samebits" and has_our_outputs

    return matching(folder, GRAPH) if shows(is_export, folder / "model.onnx") else []


def _common_factor(row: Tensor) -> int:
    """Of integers that it is a multiple of, and whose largest block has one of our two norms. 0 if there are none."""
    unit = row.double() / row.abs().max()
    norm = max(float(block.norm()) for block in unit.split(arithmetic.BLOCK))
    peaks = torch.arange(int(0.93 * NARROW_BLOCK_NORM / norm), int(2**15 / norm) + 1)
    candidates = peaks[:, None] * unit[: arithmetic.BLOCK]
    whole = candidates[(candidates - candidates.round()).abs().amax(1) < 0.02].round().long()
    return min((math.gcd(*integers) for integers in whole.tolist()), default=0)


def _stock_model(folder: Path) -> list[Path]:
    """Only its weights tell an export from the model that it was made from, and only if they are float32.

    One that was trained from an export may keep the embedding. But transformers leaves its weights private to their
    owner, where ours are as readable as the config.
    """
    table, shards = "model.embed_tokens.weight", {"model.embed_tokens.weight": "model.safetensors"}
    if has_index := shows(lambda x: json.loads(x.read_bytes())["weight_map"][table], folder / INDEX):
        shards = json.loads((folder / INDEX).read_bytes())["weight_map"]

    def is_export(path: Path) -> object:
        rows = [row for row in safe_open(path, "pt").get_slice(table)[:64] if row.any()]
        return path.stat().st_mode & 0o044 and min(map(_common_factor, rows[:8])) == 1

    if not shows(is_export, folder / shards[table]):
        return []
    weights = [folder / name for name in {*shards.values(), *[INDEX] * has_index}]
    return [*weights, *matching(folder, (*CONFIGS, *SAVED_TOKENIZER))]


def _factors(folder: Path) -> list[Path]:
    def is_ours(path: Path) -> bool:
        """torch names the archive after the file, unless it writes to a stream, as we do."""
        with zipfile.ZipFile(path) as archive:
            streamed = "archive/data.pkl" in archive.namelist()
        return streamed and (x := read_pickle(path)).layout == torch.sparse_csr and x.dtype == torch.float32

    return [path for path in folder.glob("[0-9]*/*_proj/[ab]") if shows(is_ours, path)]


def _layers(folder: Path) -> list[Path]:
    return [
        path for path in folder.glob("[0-9]*/*_proj") if shows(lambda x: read_pickle(x)["samebits"] == "layer", path)
    ]


CHECKPOINT = Kind("checkpoint", "a samebits checkpoint", (*MODEL, SHARDS), _checkpoint)
# As transformers' `save_pretrained`, which is used beside those of a tokenizer and of a generation config.
SAVED_MODEL = replace(CHECKPOINT, keeps=TOKENIZER, claims=("generation_config.json",))
TUNED_MODEL = replace(CHECKPOINT, parts=(*CHECKPOINT.parts, "finetune.json"))
ONNX = Kind("onnx", "an ONNX export", (*GRAPH, *MODEL), _onnx)
STOCK_MODEL = Kind("hf", "an export in the hf format", MODEL, _stock_model)
LEGACY = Kind("legacy", "an export of factors", FACTORS, _factors)
LAYERS = Kind("layers", "a folder of samebits layers", FACTORS, _layers)
KINDS = (CHECKPOINT, ONNX, STOCK_MODEL, LEGACY, LAYERS)
