"""Our own checkpoints, and pruned models that are stored dense."""

import json

import pytest
import torch
from helpers import OTHERS, assert_same, edit_json, edit_tensors, flip_byte, relative_error

from samebits.convert import convert, load
from samebits.convert.hf import build_model
from samebits.convert.quantize import Settings, quantize
from samebits.convert.sources import open_source
from samebits.sparse_ops import Damaged, formats, seeded
from samebits.verify import get_hash, verify_checkpoint

IDS, UP = seeded.integers((1, 9), 64, 0), "model.layers.0.mlp.up_proj"


def prune(files, density):
    def edit(tensors):
        for name, x in tensors.items():
            if x.ndim == 2:
                tensors[name] = seeded.uniform(x.shape, name, density) / 8

    edit_tensors(files.base / "model.safetensors", edit)


@pytest.mark.parametrize(
    ("density", "bits", "sparse"),
    [(0.1, 16, True), (0.5, 8, True), (0.88, 16, True), (0.88, 8, False), (0.97, 16, False)],
)
def test_a_layer_is_sparse_where_that_is_smaller(files, density, bits, sparse):
    prune(files, density)
    convert(files.base, None, files.root / "c", bits=bits)
    model, base = load(files.root / "c"), open_source(files.base)
    assert (
        sparse,
        False,
    ) == (model.get_submodule(UP).matrix.packed.SPARSE, model.model.embed_tokens.matrix.packed.SPARSE)
    assert json.loads((files.root / "c/config.json").read_text())["format_version"] == 1

    # As 0.1.0 stored it.
    like = dict.fromkeys(base.architecture.layers(), formats.quantise(torch.ones(1, 1), False, bits))
    (dense := build_model(base, like=like)).save_pretrained(files.root / "dense")
    assert_same(model(IDS).logits, dense(IDS).logits)
    assert (model.get_submodule(UP).matrix.nbytes < dense.get_submodule(UP).matrix.nbytes) == sparse
    if density == 0.1:
        for name in ("c", "dense"):
            assert verify_checkpoint(files.root / name, devices=["cpu"], base_model=files.base).problems == []


def test_zeros_that_rounding_makes_leave_a_layer_dense(files):
    prune(files, 1.0)
    edit_tensors(files.base / "model.safetensors", lambda x: x[f"{UP}.weight"][:, 0].fill_(1e5))
    convert(files.base, None, files.root / "c")
    matrix = load(files.root / "c").get_submodule(UP).matrix.packed
    assert (matrix.SPARSE, int(matrix.integers().count_nonzero())) == (False, 80)


def test_a_checkpoint_to_8_bits(files):
    model = load(files.checkpoint)
    assert convert(files.checkpoint, None, files.root / "same").model_hash == get_hash(model)
    assert {x.bits for x in convert(files.checkpoint, None, files.root / "c", bits=8).layers} == {8}
    narrow = load(files.root / "c")
    assert narrow.get_submodule(UP).k == model.get_submodule(UP).k
    assert relative_error(narrow(IDS).logits, model(IDS).logits) < 0.03
    assert (files.root / "c/tokenizer.json").exists()
    assert verify_checkpoint(files.root / "c", devices=["cpu"], base_model=files.checkpoint).problems == []
    flip_byte(files.checkpoint / "samebits-00001.safetensors", -9)
    with pytest.raises(Damaged, match="SHA-256"):
        convert(files.checkpoint, None, files.root / "d")


@pytest.mark.parametrize(
    "source", ["checkpoint", OTHERS / "awq", OTHERS / "gguf/qwen2.gguf"], ids=["ours", "awq", "gguf"]
)
def test_quantize_takes_any_source(files, source):
    summary = quantize(source := files.root / source, files.root / "q", Settings(bits=8.1, samples=2, context=32))
    assert summary.quality["mean_kl"] < 0.05
    assert verify_checkpoint(files.root / "q", devices=["cpu"], base_model=source).problems == []
    assert convert(files.root / "q", None, files.root / "again", bits=8).model_hash == summary.model_hash


@pytest.mark.parametrize(
    "change", [{"rms_norm_eps": 0.01}, {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}]
)
def test_a_checkpoint_whose_config_was_changed(files, change):
    edit_json(files.checkpoint / "config.json", **change)
    with pytest.raises(Damaged, match="its config was changed"):
        convert(files.checkpoint, None, files.root / "c")
