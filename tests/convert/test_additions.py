"""A format, a family, a source and a back end each take one line in a table, and layers may differ in format."""

import json
import shutil

import pytest
import torch
from helpers import assert_same, relative_error, tiny
from transformers import AutoConfig, AutoModelForCausalLM

from samebits.convert import convert, export_hf, export_onnx, load, sources
from samebits.convert.families import FAMILIES
from samebits.convert.families.parts import QKV, like_llama
from samebits.convert.sources.base import BaseModel
from samebits.convert.sources.folders import open_folder
from samebits.convert.synthetic import write_sources
from samebits.sparse_ops import BadInput, DenseLinear, Reference, arithmetic, formats, seeded, use_backend
from samebits.sparse_ops.backends.table import BACKENDS, Entry
from samebits.sparse_ops.model.matrix import Matrix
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


def test_a_family_that_forgets_its_window(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "ministral", like_llama)
    base, _ = write_sources(tmp_path, tiny(model_type="ministral", head_dim=12, sliding_window=50))
    with pytest.raises(BadInput, match="differs from stock"):
        convert(base, None, tmp_path / "c")


def test_a_family_keeps_its_own_fields(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "seed_oss", lambda x: like_llama(x, QKV if x.attention_bias else ()))
    config = AutoConfig.for_model(**tiny(model_type="seed_oss", head_dim=12, attention_bias=True))
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    convert(tmp_path / "base", None, tmp_path / "c")
    assert load(tmp_path / "c").model.layers[0].self_attn.k_proj.bias is not None


def test_a_format(files, monkeypatch):
    class Coarse(formats.Dense16):
        TAG, STORED = 99, ("values", "scales", "marks")

        @classmethod
        def encode(cls, weight):
            return super().encode(weight) | {"marks": torch.zeros(len(weight))}

        def quantise_input(self, x):
            return arithmetic.quantise(x, 100.0)

    monkeypatch.setitem(formats.FORMATS, Coarse.TAG, Coarse)
    model, weight = load(files.checkpoint), seeded.uniform((80, 48), 0)
    assert type(formats.quantise(weight, sparse=False)) is formats.Dense16
    model.set_submodule(UP, DenseLinear(Matrix(Coarse.quantise(weight))))
    model.save_pretrained(files.checkpoint)
    with use_backend(Reference()):
        assert_same(load(files.checkpoint)(IDS).logits, model(IDS).logits)
    with pytest.raises(BadInput, match="no function for the product of the format Coarse"):
        export_onnx(model, files.root / "other")


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [(UP, (48, 80), "48×80"), ("model.embed_tokens", (64, 48), "must be dense"), (f"{UP}s", (80, 48), "no place")],
)
def test_a_source_is_checked(files, monkeypatch, name, shape, message):
    floats, layers = open_folder(files.base), {name: lambda *_: formats.quantise(seeded.uniform(shape, 0), sparse=True)}
    monkeypatch.setattr(sources, "SOURCES", [lambda _: BaseModel(floats.stock_config, floats.readers, layers=layers)])
    with pytest.raises(BadInput, match=message):
        convert(files.base, None, files.root / "c")


def test_a_source_of_integers(files, monkeypatch):
    integers = formats.quantise(seeded.uniform((80, 48), 0, 0.3) / 8, sparse=True, bits=8)

    def open_mixed(name):
        if not str(name).endswith(".mixed"):
            return None
        floats = open_folder(name)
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
    assert "bits: 8, 16" in cli("inspect", files.root / "c").out


@pytest.fixture
def careless():
    class Careless(Reference):
        def gate(self, x, up, curve=None):
            return torch.nn.functional.silu(x) * up

    BACKENDS.append(Entry("careless", Careless))
    yield
    BACKENDS.pop()


def test_a_back_end(files, careless):
    verdict = verify_checkpoint(files.checkpoint, devices=["cpu"], reproducer=files.root / "r")
    assert verdict.problems == ["careless on cpu differs from the dense reference"]
    assert {x.case for x in run_selftest() if not x.ok} == {"gate", "other gates", "model logits", "mixture logits"}
