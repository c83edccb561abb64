"""Every tensor of a source is used or refused, however it was named and saved."""

import argparse
import collections
import io
import json
import shutil
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from helpers import assert_same, edit_json, edit_tensors
from huggingface_hub import constants
from published import compressed_layer, pickled, whole_model
from safetensors.torch import load_file, save_file

from samebits.convert import convert, load
from samebits.convert.hub import load_tokenizer
from samebits.convert.sources import weights
from samebits.sparse_ops import BadInput, DoubleSparseLegacy
from samebits.verify import get_hash
from samebits.verify.quality.evaluation import evaluate

UP, OLD_FORMAT = "model.layers.0.mlp.up_proj", {"_use_new_zipfile_serialization": False}


def converted(files, factors=None, base=None):
    convert(base or files.base, factors or files.factors, files.root / "out", overwrite=True)
    return get_hash(load(files.root / "out"))


def assert_clean(files, **sources):
    assert converted(files, **sources) == get_hash(load(files.checkpoint))


def add_tensors(files, *names):
    edit_tensors(files.base / "model.safetensors", lambda x: x.update({name: torch.ones(80) for name in names}))


def take_state(files):
    state = {name: x.clone() for name, x in load_file(files.base / "model.safetensors").items()}
    (files.base / "model.safetensors").unlink()
    return state


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        (f"{UP}.bias", "mlp_bias"),
        ("lm_head.bias", "its config must say so"),
        (f"{UP}.lora_A.default.weight", "merge the adapter"),
        (f"{UP}.weight_scale_inv", "quantised"),
        (f"{UP}.qweight", "quantised"),
        ("model.layers.2.input_layernorm.weight", "num_hidden_layers"),
        ("model.layers.0.self_attn.q_norm.weight", "remove it"),
        ("score.weight", "remove it"),
    ],
)
def test_a_leftover_is_refused(files, cli, name, advice):
    add_tensors(files, name)
    for command in ("convert", "compress"):
        result = cli(command, "--base_model", files.base, "--output", files.root / "out")
        assert result.status == 2
        assert f"{name} has no place" in result.err
        assert advice in result.err


def test_tables_that_follow_from_the_config_are_no_leftovers(files):
    add_tensors(files, "model.layers.1.self_attn.rotary_emb.inv_freq", "model.rotary_emb.cos_cached")
    assert_clean(files)


def test_leftovers_among_compressed_layers(files):
    model, layer = whole_model(files), compressed_layer(files.factors / "0/mlp.up_proj")
    layer.workspace = torch.zeros(3)
    pickled(layer, files.root / "single/0/mlp.up_proj")
    assert converted(files, files.root / "single")
    layer.bias = model.get_submodule(UP).bias = torch.nn.Parameter(torch.ones(80))
    pickled(layer, files.root / "single/0/mlp.up_proj")
    for source in (files.root / "single", pickled(model, files.root / "whole.pt")):
        with pytest.raises(BadInput, match=r"tensor \S*bias"):
            converted(files, source)


@pytest.mark.parametrize("name", ["0/up_proj.pt", "0/up", "0/mlp.up_proj/bias", "0.mlp.up_proj", "old/up_proj.bak"])
def test_a_file_of_tensors_that_no_layer_takes(files, name):
    (files.factors / name).parent.mkdir(exist_ok=True)
    torch.save(torch.ones(2), files.factors / name, **OLD_FORMAT if name == "0/up" else {})
    with pytest.raises(BadInput, match=Path(name).name):
        converted(files)


def trainer_state():
    arguments = argparse.Namespace(folder=Path("runs"), counts=collections.defaultdict(list, a=[1]))
    moments = {"state": {0: {"exp_avg": torch.ones(3)}}}
    return {"args": arguments, "optimizer": moments, "best_loss": torch.tensor(2.0), "rng": np.arange(3)}


WRAPPINGS = {
    "bare": lambda x: {name.removeprefix("model."): tensor for name, tensor in x.items()},
    "compiled and distributed": lambda x: {f"module._orig_mod.{name}": tensor for name, tensor in x.items()},
    "under model": lambda x: {"model": x} | trainer_state(),
    "under state_dict": lambda x: {"state_dict": x | {"lm_head.weight": x["model.embed_tokens.weight"]}, "epoch": 3},
}


@pytest.mark.parametrize("options", [{}, OLD_FORMAT], ids=["zip", "old"])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_wrappings_of_a_state_dict(files, wrapping, options):
    torch.save(WRAPPINGS[wrapping](take_state(files)), files.base / "pytorch_model.bin", **options)
    assert_clean(files)
    (text := files.root / "text.txt").write_text("w1 w5 w2 w9")
    assert evaluate(files.checkpoint, text, base_model=files.base).mean_kl < 1e-5


@pytest.mark.parametrize(("key", "message"), [("ema", "several models"), ("extra", r"extra\.w has no place")])
def test_more_than_a_model_and_its_trainer(files, key, message):
    state = take_state(files)
    torch.save({"model": state, key: state if key == "ema" else {"w": torch.ones(2)}}, files.base / "pytorch_model.bin")
    with pytest.raises(BadInput, match=message):
        converted(files)


def test_a_whole_model_under_a_key(files):
    state = whole_model(files).state_dict()
    expected = converted(files, pickled(state, files.root / "plain.pt"))
    assert converted(files, pickled({"model": state} | trainer_state(), files.root / "wrapped.pt")) == expected


def test_the_old_format_is_read_once_and_runs_nothing(files, monkeypatch):
    class Trap:
        def __reduce__(self):
            return shutil.rmtree, (str(files.onnx),)

    for path in files.factors.glob("*/*/[ab]"):
        torch.save(torch.load(path), path, **OLD_FORMAT)
    torch.save(take_state(files) | {"args": Trap()}, files.base / "pytorch_model.bin", **OLD_FORMAT)
    reads, read = [], weights.read_pickle
    monkeypatch.setattr(weights, "MAPPED_BYTES", 0)
    monkeypatch.setattr(weights, "read_pickle", lambda path: reads.append(path) or read(path))
    assert_clean(files)
    assert (len(reads), files.onnx.exists()) == (1, True)


def test_shards_that_disagree(files):
    state = take_state(files)
    save_file(state, files.base / "1.safetensors")
    save_file({"model.norm.weight": state["model.norm.weight"]}, files.base / "2.safetensors")
    places = {"a": "1.safetensors", "b": "2.safetensors"}
    (files.base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_clean(files)
    save_file({"model.norm.weight": torch.ones(48)}, files.base / "2.safetensors")
    with pytest.raises(BadInput, match=r"another model\.norm\.weight"):
        converted(files)


def test_a_config_that_names_its_weights(files):
    shutil.copy(files.base / "model.safetensors", files.base / "tuned.safetensors")
    edit_tensors(files.base / "model.safetensors", lambda x: x["model.norm.weight"].zero_())
    edit_json(files.base / "config.json", transformers_weights="tuned.safetensors")
    assert_clean(files)


def test_float8_without_scales_is_only_a_type(files):
    state, hashes = take_state(files), set()
    for dtype in (torch.float8_e4m3fn, torch.float32):
        save_file({k: x.to(torch.float8_e4m3fn).to(dtype) for k, x in state.items()}, files.base / "model.safetensors")
        hashes.add(converted(files))
    assert len(hashes) == 1


def test_repeated_entries_add_up_in_any_order():
    def factor(values):
        places = [[0] * (len(values) + 1), [1] * len(values) + [0]]
        a = torch.sparse_coo_tensor(places, [*values, 3.0], (1, 2))
        return DoubleSparseLegacy(1, 2, 2, a, torch.eye(2)).dense()[0]

    assert factor([0.5, 0.25, 0.0]).tolist() == [[3.0, 0.75]]
    assert factor([0.5, -0.5]).tolist() == [[3.0, 0.0]]
    first, *others = map(factor, permutations([2.0**40, -(2.0**40), 1e-5, 1.0]))
    for other in others:
        assert_same(other, first)


def test_torchs_global_settings_change_no_byte(files):
    torch.use_deterministic_algorithms(True)
    try:
        before = torch.get_rng_state()
        with torch.autocast("cpu"):
            assert_clean(files)
        assert torch.equal(torch.get_rng_state(), before)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_lone_sentencepiece_model(files):
    for name in ("tokenizer.json", "chat_template.jinja"):
        (files.base / name).unlink()
    model, text = io.BytesIO(), "the tide turns at the harbour"
    options = {"model_type": "bpe", "vocab_size": 30, "num_threads": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([text]), model_writer=model, **options)
    (files.base / "tokenizer.model").write_bytes(model.getvalue())
    (files.base / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert_clean(files)
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text)
    assert load_tokenizer(files.root / "out")(text, add_special_tokens=False).input_ids == expected


def test_a_hub_cache_that_lacks_unneeded_files_works_offline(files, monkeypatch):
    repository, commit = files.root / "cache/models--some--model", "a" * 40
    snapshot = shutil.copytree(files.base, repository / "snapshots" / commit)
    listing = {name: {"size": 1, "blob_id": commit} for name in ("config.json", "trainer_state.json")}
    for name, content in (("refs/main", commit), (f"trees/{commit}.json", {"format_version": 1, "files": listing})):
        (repository / name).parent.mkdir()
        (repository / name).write_text(content if isinstance(content, str) else json.dumps(content))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_clean(files, base="some/model")
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(BadInput, match=r"has no model\.safetensors"):
        converted(files, base="some/model")


@pytest.mark.parametrize("linked", [False, True])
def test_a_block_that_is_out_of_place(files, linked):
    (files.factors / "layers").mkdir()
    (files.factors / "1").rename(files.root / "elsewhere" if linked else files.factors / "layers/1")
    if linked:
        (files.factors / "1").symlink_to(files.root / "unmounted")
    with pytest.raises(BadInput, match="leads nowhere" if linked else "would not be used"):
        convert(files.base, files.factors, files.root / "c")


def test_a_base_model_with_other_tokens(files, cli):
    (text := files.root / "text").write_text("w1 w2 w3 " * 99)
    path = files.base / "tokenizer.json"
    path.write_text(path.read_text().replace('"w5"', '"five"'))
    for command, *more in (["eval"], ["finetune", "--context", 8, "--output", files.root / "t"]):
        result = cli(command, files.checkpoint, "--text", text, "--base_model", files.base, *more)
        assert (result.status, "another vocabulary" in result.err) == (2, True)
