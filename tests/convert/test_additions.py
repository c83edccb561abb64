"""A family, a source and a back end each take one line in a table, and layers may differ in format."""

import json
import shutil

import pytest
import torch
from helpers import assert_same, relative_error, tiny
from transformers import AutoModelForCausalLM

from samebits.convert import convert, export_hf, load, sources
from samebits.convert.families import FAMILIES
from samebits.convert.families.llama import like_llama
from samebits.convert.sources.base import BaseModel
from samebits.convert.sources.floats import open_floats
from samebits.convert.synthetic import write_sources
from samebits.sparse_ops import DenseLinear, Reference, formats, seeded
from samebits.sparse_ops.backends.table import BACKENDS, Entry
from samebits.verify import verify_checkpoint
from samebits.verify.selftest import run_selftest

IDS, UP = seeded.integers((1, 9), 64, 0), "model.layers.1.mlp.up_proj"


def test_a_family(tmp_path, monkeypatch):
    def ministral(config):
        windows = [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
        return like_llama(config, windows=windows)

    monkeypatch.setitem(FAMILIES, "ministral", ministral)
    kinds = ["full_attention", "sliding_attention"]
    base, factors = write_sources(
        tmp_path, tiny(model_type="ministral", head_dim=12, sliding_window=50, layer_types=kinds)
    )
    convert(base, factors, tmp_path / "c")
    assert verify_checkpoint(tmp_path / "c", devices=["cpu"], base_model=base, tensors_path=factors).problems == []
    again = AutoModelForCausalLM.from_pretrained(export_hf(model := load(tmp_path / "c"), tmp_path / "hf"))
    assert (again.config.model_type, again.config.layer_types) == ("ministral", kinds)
    assert relative_error(model(IDS).logits, again(IDS).logits.detach()) < 2e-3


def test_a_source_of_integers(files, monkeypatch):
    integers = formats.quantise(seeded.uniform((80, 48), 0, 0.3) / 8, sparse=True, bits=8)

    def open_mixed(name):
        if not str(name).endswith(".mixed"):
            return None
        floats = open_floats(name)
        readers = {key: read for key, read in floats.readers.items() if key != f"{UP}.weight"}
        return BaseModel(floats.stock_config, readers, layers={UP: lambda m, n: integers})

    monkeypatch.setattr(sources, "SOURCES", [open_mixed, *sources.SOURCES])
    convert(source := shutil.copytree(files.base, files.root / "m.mixed"), None, files.root / "c")
    assert_same(load(files.root / "c").get_submodule(UP).to_dense(), integers.floats())
    verdict = verify_checkpoint(files.root / "c", devices=["cpu"], base_model=source)
    assert verdict.problems == []
    assert verdict.quality.mean_kl < 1e-4


def test_layers_of_several_formats(files, cli):
    convert(files.base, None, files.root / "c")
    model, stock = load(files.root / "c"), AutoModelForCausalLM.from_pretrained(files.base)
    model.set_submodule(UP, DenseLinear.from_weight(stock.get_submodule(UP).weight, bits=8))
    model.save_pretrained(files.root / "c")
    assert json.loads(cli("verify", files.root / "c", "--base_model", files.base, "--json").out)["problems"] == []
    assert "8 and 16" in cli("inspect", files.root / "c").out


@pytest.fixture
def careless():
    class Careless(Reference):
        def gate(self, x, up):
            return torch.nn.functional.silu(x) * up

    BACKENDS.append(Entry("careless", Careless))
    yield
    BACKENDS.pop()


def test_a_back_end(files, careless):
    verdict = verify_checkpoint(files.checkpoint, devices=["cpu"], reproducer=files.root / "r")
    assert verdict.problems == ["careless on cpu differs from the dense reference"]
    assert {x.case for x in run_selftest() if not x.ok} == {"gate", "model logits"}
