import json
import platform
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import OTHERS, ROOT, assert_same, listing, onnx_logits, require, tiny
from onnx_models import write_model
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from samebits.convert import convert, export_onnx, from_onnx, load
from samebits.convert.onnx import find_difference
from samebits.convert.onnx.export import weights
from samebits.convert.synthetic import MIXTURE, SHAPES, seeded_model, write_sources
from samebits.sparse_ops import BadInput, seeded
from samebits.verify.feeds import seeded_feeds

LEVELS = onnxruntime.GraphOptimizationLevel.__members__


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("threads", [1, 2])
def test_the_same_bytes_at_each_level(small, model, level, threads):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = LEVELS[level], threads
    session = onnxruntime.InferenceSession(small.onnx / "model.onnx", options)
    ids, places = seeded.integers((3, 40), 300, 0), torch.arange(40)
    mask = torch.stack([places >= 0, places >= 11, places < 33]).long()
    expected = model(ids, attention_mask=mask).logits
    assert_same(onnx_logits(session, ids, mask), expected)
    assert_same(onnx_logits(session, ids, mask, cached=True), expected)
    assert_same(onnx_logits(session, ids[1:2, 11:]), expected[1:2, 11:])


def test_it_is_standard(small):
    onnx.checker.check_model(small.onnx / "model.onnx", full_check=True)
    model = onnx.load(small.onnx / "model.onnx", load_external_data=False)
    assert {node.domain for function in model.functions for node in function.node} == {""}
    assert {node.op_type for node in model.graph.node if node.domain} == {function.name for function in model.functions}
    assert [x.name for x in model.graph.input][:4] == [
        "input_ids",
        "attention_mask",
        "position_ids",
        "past_key_values.0.key",
    ]
    assert [x.name for x in model.graph.output][:3] == ["logits", "present.0.key", "present.0.value"]
    assert not any(x.name.startswith("lm_head") for x in model.graph.initializer)


def test_biases_eight_bits_and_a_moved_folder(tmp_path):
    sources = write_sources(tmp_path, tiny(attention_bias=True, mlp_bias=True, tie_word_embeddings=False))
    convert(*sources, tmp_path / "checkpoint", bits=8)
    model, ids = load(tmp_path / "checkpoint"), seeded.integers((1, 9), 64, 0)
    shutil.move(export_onnx(model, tmp_path / "first").parent, tmp_path / "moved")
    assert_same(onnx_logits(onnxruntime.InferenceSession(tmp_path / "moved/model.onnx"), ids), model(ids).logits)


def test_it_replaces_nothing_unasked(files):
    before = listing(files.onnx)
    with pytest.raises(BadInput, match="already exists"):
        export_onnx(load(files.checkpoint), files.onnx)
    export_onnx(load(files.checkpoint), files.onnx, overwrite=True)
    assert listing(files.onnx) == before


def test_the_folder_is_complete_but_is_no_stock_model(files):
    assert AutoTokenizer.from_pretrained(files.onnx)("w3 w9").input_ids == [3, 9]
    assert AutoTokenizer.from_pretrained(files.onnx).chat_template
    assert AutoConfig.from_pretrained(files.onnx).model_type == "llama"
    assert GenerationConfig.from_pretrained(files.onnx) == load(files.checkpoint).generation_config
    for loader in (AutoModel, AutoModelForCausalLM):
        with pytest.raises(OSError, match="no file named"):
            loader.from_pretrained(files.onnx)


def test_the_tokenizer_is_saved_as_transformers_4_reads_it(files):
    tokenizer = AutoTokenizer.from_pretrained(files.checkpoint, extra_special_tokens={"image_token": "w9"})
    tokenizer("w1 w2 w3", truncation=True, max_length=2)
    tokenizer.save_pretrained(files.root / "words")
    export_onnx(load(files.checkpoint), folder := files.root / "other", tokenizer_from=files.root / "words")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert (settings["tokenizer_class"], settings["extra_special_tokens"]) == (
        "PreTrainedTokenizerFast",
        {"image_token": "w9"},
    )
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode("w1 w2 w3").ids == [1, 2, 3]
    assert AutoTokenizer.from_pretrained(folder).image_token == "w9"


def test_the_config_gives_optimum_the_caches_shape(tmp_path):
    export_onnx(load(ROOT / "tests/released/0.1.0/ignored-settings/qwen-window"), tmp_path / "window")
    export_onnx(seeded_model(tiny(head_dim=20), None), tmp_path / "wide")
    settings = json.loads((tmp_path / "wide/config.json").read_text())
    assert settings["hidden_size"] // settings["num_attention_heads"] == 20


def test_it_does_not_take_the_place_of_a_model(files):
    before = listing(files.base)
    with pytest.raises(BadInput, match="not known to be a part of an ONNX export"):
        export_onnx(load(files.checkpoint), files.base, overwrite=True)
    assert listing(files.base) == before


def test_the_last_logits_alone(files, cli):
    last = files.root / "last"
    assert cli("export", files.checkpoint, "--output", last, "--last_logits").status == 0
    module = from_onnx(last)
    feeds = seeded_feeds(module, 2, 7, 0)
    (logits,) = onnxruntime.InferenceSession(last / "model.onnx").run(
        ["logits"], {k: x.numpy() for k, x in feeds.items()}
    )
    assert_same(torch.from_numpy(logits), load(files.checkpoint)(feeds["input_ids"]).logits[:, -1:].contiguous())
    for subject in ([last], [files.checkpoint, "--onnx", last]):
        result = cli("verify", *subject, "--tokens", 140)
        assert result.status == 0, result.out + result.err
    assert cli("export", files.checkpoint, "--output", files.root / "hf", "--format", "hf", "--last_logits").status == 2


def narrow_model(kind, folder):
    if kind in ("dense", "sparse", "byte rule"):
        return seeded_model(SHAPES["small"], 0.5 if kind == "sparse" else None, 4 if kind == "byte rule" else 8)
    if kind.endswith("experts"):
        return seeded_model(MIXTURE, 0.5 if kind == "sparse experts" else None, 8)
    convert(OTHERS / kind, None, folder / "checkpoint")
    return load(folder / "checkpoint")


@pytest.mark.parametrize("kind", ["dense", "sparse", "byte rule"])
def test_a_weight_takes_about_a_byte(tmp_path, kind):
    model = narrow_model(kind, tmp_path)
    size = export_onnx(model, tmp_path / "onnx").with_suffix(".onnx.data").stat().st_size
    assert size < 1.2 * model.num_parameters()


@pytest.mark.parametrize(
    "kind", ["dense", "sparse", "experts", "sparse experts", "gguf/llama.gguf", "ct13-24-fp8", "bnb-nf4-double", "awq"]
)
def test_packed_weights_are_expanded_as_a_session_opens(tmp_path, monkeypatch, kind):
    model, options = narrow_model(kind, tmp_path), onnxruntime.SessionOptions()
    monkeypatch.setattr(weights, "PIECE", model.config.hidden_size**2)
    packed, unpacked = (export_onnx(model, tmp_path / str(x), unpacked=x) for x in (False, True))
    assert (find_difference(packed, model), find_difference(unpacked, model)) == (None, None)
    onnx.checker.check_model(packed, full_check=True)
    operations = [Counter(node.op_type for node in onnx.load(path).graph.node) for path in (packed, unpacked)]
    assert (operations[0]["Later"], operations[1]["Planes"]) == (weights.TURNS, 0)

    module = from_onnx(packed)
    expected = model(ids := (feeds := seeded_feeds(module, 1, 5, 0))["input_ids"]).logits
    assert_same(module(**feeds)[0], expected)
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimised.onnx"), 3
    assert_same(onnx_logits(onnxruntime.InferenceSession(packed, options), ids), expected)
    left = {node.op_type for node in onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node}
    assert not left & {"BitwiseXor", "Dropout", "If"}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = LEVELS["ORT_DISABLE_ALL"]
    assert_same(onnx_logits(onnxruntime.InferenceSession(packed, options), ids), expected)


ON_AVX2 = """
import sys, numpy, onnxruntime
for folder in sys.argv[1:]:
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    numpy.save(f"{folder}/found.npy", session.run(None, dict(numpy.load(f"{folder}/feeds.npz")))[0])
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs this Python under emulation")
def test_no_product_saturates_with_avx2_alone(tmp_path):
    """There ONNX Runtime adds each pair of products in 16 bits. The last model shows that this is emulated."""
    require("qemu-x86_64")
    expected = {}
    for bits in (4, 16):
        export_onnx(model := seeded_model(tiny(num_hidden_layers=1), None, bits), folder := tmp_path / str(bits))
        np.savez(folder / "feeds.npz", **(feeds := seeded_feeds(from_onnx(folder), 2, 9, 0)))
        expected[folder] = model(feeds["input_ids"]).logits
    bare = "g (uint8[2, 64] x) => (int32[2, 16] y) { y = MatMulInteger(x, w) }"
    write_model(control := tmp_path / "control", bare, {"w": torch.full((64, 16), 127, dtype=torch.int8)})
    np.savez(control / "feeds.npz", x=np.full((2, 64), 255, np.uint8))
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", ON_AVX2, *expected, control]
    subprocess.run(command, check=True, capture_output=True)
    for folder, logits in expected.items():
        assert_same(torch.from_numpy(np.load(folder / "found.npy")), logits)
    assert np.load(control / "found.npy").max() < 64 * 255 * 127
