"""`bench --base_model`. The peer is built for the processor, which takes too long for CI."""

import json

import pytest
from conftest import write_tokenizer
from helpers import tiny

from samebits.convert import convert
from samebits.convert.calibration import tokens
from samebits.convert.synthetic import write_sources
from samebits.sparse_ops import seeded
from samebits.verify.bench import llama_cpp
from samebits.verify.quality import evaluation

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = [
    {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 64}},
    {"model_type": "qwen2", "tie_word_embeddings": False},
    {"model_type": "qwen3", "head_dim": 64},
]


@pytest.mark.skipif(not llama_cpp.is_installed(), reason="llama-cpp-python is not installed")
@pytest.mark.parametrize("changes", MODELS)
def test_the_peer_runs_the_same_model(tmp_path, cli, monkeypatch, changes):
    monkeypatch.chdir(tmp_path)
    base, _ = write_sources(tmp_path, tiny(hidden_size=256, intermediate_size=256, **changes))
    write_tokenizer(base)
    convert(base, None, "ckpt")
    for module in (tokens, evaluation):  # transformers would not read a Qwen2's tokenizer as ours
        monkeypatch.setattr(module, "file_ids", lambda *given: seeded.integers(given[-1:], 64, 0))
    options = "--text text --calibration text --windows 1 --gguf Q8_0 Q4_0 --rounds 1 --output r.json --plot p.png"
    result = cli("bench", "ckpt", "--base_model", base, *options.split())
    assert result.status == 0, result.err
    ours, wide, narrow = json.loads((tmp_path / "r.json").read_text())["models"]
    assert 0 < ours["mean_kl"] < wide["mean_kl"] < min(1e-3, narrow["mean_kl"] / 10)
    assert ours["bytes"] > wide["bytes"] > narrow["bytes"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--text t", "--text does not go"),
        ("--base_model m", "needs --text"),
        ("--base_model m --text t --only model", "--only does not go"),
        ("--base_model m --text t", "not installed"),
    ],
)
def test_bad_input(cli, files, monkeypatch, words, message):
    monkeypatch.setattr(llama_cpp, "is_installed", lambda: False)
    result = cli("bench", files.checkpoint, *words.split())
    assert (result.status, message in result.err) == (2, True)
