"""What is in a checkpoint, a folder of factors or an ONNX file."""

import math
from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path

import onnx
from torch import Tensor, nn

from ...convert import SamebitsForCausalLM, load
from ...convert.building import LayerReport
from ...convert.checkpoint.artifacts import is_artifact
from ...convert.checkpoint.storage import MANIFEST, recorded, stored_bytes
from ...convert.hf.loading import layer_files
from ...convert.onnx.export.files import MODEL
from ...convert.onnx.importer.importing import read_model
from ...convert.pickles import read_pickle
from ...convert.sources.factor_files import FactorFiles, find_factors, read_factors, short_name
from ...convert.sources.published import InModel
from ...convert.sources.weights import has_weights
from ...convert.summary import Summary
from ...sparse_ops import BadInput
from ...sparse_ops.errors import about
from ...sparse_ops.model.matrix import Matrix
from ...sparse_ops.model.modules import Embedding, Weighted
from ..hashes import get_hash
from ..quality import Agreement


def summarise_layers(model: nn.Module, checkpoint: Path) -> list[LayerReport]:
    errors, rows = recorded(checkpoint, "errors"), []
    seen: set[Matrix] = set()
    for name, x in model.named_modules():
        if isinstance(x, Weighted) and (matrices := x.matrices())[0] not in seen:  # a tied head is the embedding
            size = sum(one.nbytes for one in matrices) + sum(bias.nbytes for bias in x.buffers(recurse=False))
            rows.append(
                LayerReport(name, x.m, x.n, getattr(x, "k", None), x.density, size, errors.get(name), matrices[0].bits)
            )
            seen.update(matrices if isinstance(x, Embedding) else ())
    return rows


@dataclass(frozen=True)
class Contents:
    facts: dict[str, str]
    layers: list[LayerReport]
    source: nn.Module | dict[str, FactorFiles] | onnx.ModelProto
    summary: Summary | None = None  # of a whole model

    def patterns(self, name: str | None) -> tuple[str, dict[str, Tensor]]:
        """A layer's name and where its matrices are non-zero: by default, the first sparse layer's."""
        rows = [x for x in self.layers if (name in (x.name, short_name(x.name)) if name else x.k is not None)]
        if not rows:
            raise BadInput(f"there is no layer {name}; --layers lists their names" if name else "no layer is sparse")
        if isinstance(self.source, dict):
            matrices = dict(zip("ab", read_factors(self.source[rows[0].name]).dense(), strict=True))
        else:
            assert isinstance(self.source, nn.Module)
            children = reversed(list(self.source.get_submodule(rows[0].name).named_children()))
            matrices = {key: matrix.to_dense() for key, matrix in children if isinstance(matrix, Matrix)}
        return short_name(rows[0].name), {key: matrix != 0 for key, matrix in matrices.items()}


def _onnx(path: Path) -> Contents:
    model = read_model(path)

    def described(values: list[onnx.ValueInfoProto]) -> str:
        shapes = ([str(d.dim_param or d.dim_value) for d in x.type.tensor_type.shape.dim] for x in values)
        lines = [f"{x.name} [{', '.join(shape)}]" for x, shape in zip(values, shapes, strict=True)]
        return "; ".join(lines[:4]) + (f"; and {len(lines) - 4} more" if len(lines) > 4 else "")

    graph, counts = model.graph, Counter(node.op_type for node in model.graph.node)
    size = sum(
        math.prod(x.dims) * onnx.helper.tensor_dtype_to_np_dtype(x.data_type).itemsize for x in graph.initializer
    )
    facts = {
        "kind": f"ONNX, written by {model.producer_name or 'an unnamed tool'}",
        "opsets": ", ".join(f"{x.domain or 'ai.onnx'} {x.version}" for x in model.opset_import),
        "inputs": described(list(graph.input)),
        "outputs": described(list(graph.output)),
        "initializers": f"{len(graph.initializer)}, of {size:,} bytes",
        "local functions": str(len(model.functions)),
        "nodes": ", ".join(f"{count} {op}" for op, count in counts.most_common()),
    }
    return Contents(facts, [], model)


def _factors(root: Path) -> Contents:
    found, rows = find_factors(root, None), []
    for name, path in found.items():
        with about(short_name(name)):
            legacy = read_factors(path)
            density = sum(int(x.count_nonzero()) for x in legacy.dense()) / (legacy.m * legacy.n)
        if isinstance(path, InModel):
            size = sum(x.nbytes for x in path.fields().values())
        else:
            size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        rows.append(LayerReport(name, legacy.m, legacy.n, legacy.k, density, size, None))
    layouts = {"legacy" if isinstance(path, Path) and path.is_dir() else "compressed" for path in found.values()}
    return Contents({"kind": f"factors in the {' and '.join(sorted(layouts))} layout"}, rows, found)


def _saved_layers(path: Path) -> Contents:
    model = nn.Module()
    for name, layer in load(path).items():
        parent = model
        *steps, last = name.split(".")
        for step in steps:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = parent.get_submodule(step)
        parent.add_module(last, layer)
    return Contents({"kind": "single layers", "hash": get_hash(model)}, summarise_layers(model, path), model)


def inspect_path(path: Path) -> Contents:
    if path.suffix == ".onnx" and path.is_file():
        return _onnx(path)
    if (files := layer_files(path)) and is_artifact(read_pickle(files[0])):
        return _saved_layers(path)
    if (path / MODEL).exists() and not (path / MANIFEST).exists():
        return _onnx(path / MODEL)
    if path.is_dir() and (has_weights(path) or not (path / "config.json").exists()):
        return _factors(path)
    if path.is_file() and (path.suffix == ".safetensors" or not is_artifact(read_pickle(path))):
        return _factors(path)
    model = load(path)
    if not isinstance(model, SamebitsForCausalLM):
        model = nn.ModuleDict({"layer": model})
        return Contents({"kind": "one layer", "hash": get_hash(model["layer"])}, summarise_layers(model, path), model)
    config = model.config
    facts = {
        "kind": f"checkpoint, format {config.format_version}, arithmetic {config.arithmetic_version}",
        "shape": f"depth {config.num_hidden_layers}, width {config.hidden_size}, vocabulary {config.vocab_size}",
        "bits": ", ".join(map(str, sorted({x.bits for x in model.modules() if isinstance(x, Matrix)}))),
    }
    layers, quality = summarise_layers(model, path), recorded(path, "quality")
    is_whole = quality.keys() == {x.name for x in fields(Agreement)}
    summary = Summary(
        layers, stored_bytes(path), model.num_parameters(), get_hash(model), quality if is_whole else None
    )
    return Contents(facts, layers, model, summary)
