"""Layers and whole models as the published kernel package saves them."""

import sys
import types
from unittest import mock

import torch
from transformers import LlamaForCausalLM

PACKAGE = types.ModuleType("double_sparse_compression")
PACKAGE.SparsifiedLinear = type("SparsifiedLinear", (torch.nn.Module,), {"__module__": PACKAGE.__name__})


def compressed_layer(folder):
    """As the published kernel package holds one: empty rows of b go last, and are not listed."""
    a, b = (torch.load(folder / name).to_dense() for name in "ab")
    layer, order = PACKAGE.SparsifiedLinear(), b.count_nonzero(1).argsort(descending=True)
    (layer.m, layer.k), layer.n, layer.non_zero_rows = a.shape, b.shape[1], int(b.any(1).sum())
    for name, factor in (("a", a[:, order]), ("b", b[order][: layer.non_zero_rows])):
        rows = factor.to_sparse_csr()
        entries = rows.values().half().view(torch.int16).int() << 16 | rows.col_indices().int()
        setattr(layer, f"{name}_row_offsets", torch.nn.Parameter(rows.crow_indices().int(), requires_grad=False))
        setattr(layer, f"{name}_col_vals", torch.nn.Parameter(entries, requires_grad=False))
    return layer


def pickled(value, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with mock.patch.dict(sys.modules, {PACKAGE.__name__: PACKAGE}):
        torch.save(value, path)
    return path


def whole_model(files):
    model = LlamaForCausalLM.from_pretrained(files.base, dtype=torch.float16)
    for folder in files.factors.glob("*/*"):
        model.set_submodule(f"model.layers.{folder.parent.name}.{folder.name}", compressed_layer(folder))
    return model
