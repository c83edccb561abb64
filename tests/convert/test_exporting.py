"""The ways out, and exporting without loading."""

import json

import pytest
import torch
from helpers import edit_json, flip_byte, listing, relative_error, tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits.convert import convert, export_hf, load
from samebits.convert.checkpoint import storage
from samebits.convert.hf.streaming import stream_model
from samebits.convert.synthetic import seeded_model, write_sources
from samebits.sparse_ops import BadInput, seeded

IDS = seeded.integers((2, 20), 64, 0)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-3), ("float16", 5e-3)])
def test_a_plain_model(cli, files, dtype, error):
    assert (
        cli("export", files.checkpoint, "--format", "hf", "--dtype", dtype, "--output", files.root / "hf").status == 0
    )
    plain = AutoModelForCausalLM.from_pretrained(files.root / "hf").requires_grad_(False)
    assert (type(plain).__name__, plain.dtype) == ("LlamaForCausalLM", getattr(torch, dtype))
    assert relative_error(plain(IDS).logits, load(files.checkpoint)(IDS).logits) < error
    assert AutoTokenizer.from_pretrained(files.root / "hf")("w3 w4").input_ids == [3, 4]
    assert "samebits" not in (files.root / "hf/config.json").read_text().lower()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_each_family_in_shards(tmp_path, monkeypatch, family):
    settings = tiny(model_type=family, tie_word_embeddings=False, head_dim=12, sliding_window=40)
    convert(*write_sources(tmp_path, settings), tmp_path / "ckpt")
    monkeypatch.setattr(storage, "SHARD_BYTES", 30000)
    folder = export_hf(stream_model(tmp_path / "ckpt"), tmp_path / "hf")
    assert len(list(folder.glob("model-*-of-*.safetensors"))) > 2
    plain, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert plain.config.model_type == family
    assert getattr(plain.config, "sliding_window", None) == (40 if family == "mistral" else None)
    assert relative_error(plain(IDS).logits.detach(), load(tmp_path / "ckpt")(IDS).logits) < 1e-3


def test_the_factors(cli, files):
    assert cli("export", files.checkpoint, "--format", "legacy", "--output", files.root / "ab").status == 0
    assert listing(files.root / "ab").keys() == {".samebits-legacy.json", *listing(files.factors)}
    a, b = (torch.load(files.root / "ab/0/mlp.up_proj" / name) for name in "ab")
    assert (a.layout, a.dtype) == (torch.sparse_csr, torch.float32)
    assert torch.equal(b.to_dense(), load(files.checkpoint).model.layers[0].mlp.up_proj.b.to_dense())
    convert(files.base, files.root / "ab", files.root / "again")
    assert relative_error(load(files.root / "again")(IDS).logits, load(files.checkpoint)(IDS).logits) < 1e-3


def test_streaming_holds_no_values_and_writes_the_same_file(cli, files):
    assert not any(x.numel() for name, x in stream_model(files.checkpoint).named_buffers() if name.endswith("values"))
    assert cli("export", files.checkpoint, "--output", files.root / "streamed").status == 0
    assert listing(files.root / "streamed") == listing(files.onnx)


@pytest.mark.parametrize("kind", ["onnx", "hf", "legacy"])
def test_damage_stops_an_export(cli, files, kind):
    shard = next(files.checkpoint.glob("*.safetensors"))
    values = load(files.checkpoint).model.layers[1].mlp.up_proj.a.values
    flip_byte(shard, shard.read_bytes().index(values.numpy().tobytes()))
    result = cli("export", files.checkpoint, "--format", kind, "--output", files.root / "out")
    assert result.status == 2
    assert "layers.1.mlp.up_proj.a.values does not match" in result.err
    assert not (files.root / "out").exists()


def test_refusals(cli, files):
    before = listing(files.checkpoint)
    with pytest.raises(BadInput, match="holds a samebits checkpoint"):
        export_hf(load(files.checkpoint), files.checkpoint, overwrite=True)
    assert listing(files.checkpoint) == before
    assert (
        "--dtype goes with" in cli("export", files.checkpoint, "--dtype", "float16", "--output", files.root / "x").err
    )
    seeded_model(tiny(), None).save_pretrained(files.root / "dense")
    assert (
        "no double-sparse layer"
        in cli("export", files.root / "dense", "--format=legacy", "--output", files.root / "x").err
    )


@pytest.mark.parametrize(
    "window",
    [
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
        {"model_type": "qwen3", "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
        {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]},
    ],
)
def test_a_window_stays_on_its_blocks(tmp_path, window):
    base, _ = write_sources(tmp_path, tiny(head_dim=12, sliding_window=5, **window))
    convert(base, None, tmp_path / "ckpt")
    folders = export_hf(load(tmp_path / "ckpt"), tmp_path / "hf"), base
    assert relative_error(*(AutoModelForCausalLM.from_pretrained(x)(IDS).logits.detach() for x in folders)) < 1e-3


def test_an_export_names_only_its_own_files_and_suits_older_readers(files):
    rope = {"rope_type": "linear", "rope_theta": 5e5, "factor": 2.0}
    edit_json(files.base / "config.json", transformers_weights="model.safetensors", rope_parameters=rope)
    convert(files.base, None, files.root / "c")
    folder = export_hf(model := load(files.root / "c"), files.root / "hf")
    settings = json.loads((folder / "config.json").read_text())
    assert (settings["rope_theta"], settings["rope_scaling"], "transformers_weights" in settings) == (5e5, rope, False)
    assert relative_error(AutoModelForCausalLM.from_pretrained(folder)(IDS).logits.detach(), model(IDS).logits) < 2e-3
