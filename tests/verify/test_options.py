"""What `verify` and `generate` refuse before any work, and what they leave alone."""

import json

import pytest
import torch
from helpers import ROOT

from samebits.verify import checkpoints, get_hash
from samebits.verify.runners import model_runner

OLD = ROOT / "tests/released/0.1.0"
WINDOWED, EXPORT, GRAPH = (OLD / x for x in ("checkpoints/mistral-dense-8", "onnx/mistral-dense-8", "graph/model.onnx"))


@pytest.mark.parametrize(
    "words",
    [
        ["verify", WINDOWED, "--expect", "0" * 64, "--expect", "1" * 64],
        ["verify", WINDOWED, "--replay", "a.json", "--replay", "b.json"],
        ["verify", WINDOWED, "--base_model", "a", "--base-model", "b"],
        ["verify", WINDOWED, "--seed", 0, "--prompt", "w1"],
        ["verify", GRAPH, "--seed", 0, "--replay", "a.json"],
        ["generate", WINDOWED, "--prompt", "w1", "--prompt", "w2"],
        ["eval", WINDOWED, "--text", "a.txt", "--text", "b.txt"],
    ],
)
def test_no_option_is_dropped(cli, words):
    with pytest.raises(SystemExit, match="2"):
        cli(*words)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["verify", "absent", "--expect", "abc"], "64 hexadecimal digits"),
        (["verify", GRAPH, "--expect", ""], "64 hexadecimal digits"),
        (["verify", GRAPH, "--inputs", "x.npz", "--seed", 0], "--seed does not go with --inputs"),
        (["verify", GRAPH, "--prompt", ""], "--prompt does not go"),
        (["verify", WINDOWED, "--inputs", ""], "--inputs goes with an ONNX model"),
        (["verify", "absent", "--text", "no-such-text"], "no-such-text"),
        (["verify", "absent", "--tokens", 2**20 + 1], "context limit"),
        (["verify", EXPORT, "--tokens", 10**12], "context limit"),
        (["verify", WINDOWED, "--tokens", 65], "sliding window of 64"),
        (["verify", WINDOWED, "--prompt", "w1 " * 65], "sliding window of 64"),
        (["verify", WINDOWED, "--prompt", "w1 \ud83d"], "surrogate"),
        (["generate", "absent", "--prompt", "w1", "--max_new_tokens", 10**9], "context limit"),
        (["generate", WINDOWED, "--prompt", "w1 w2", "--max_new_tokens", 64], "2 tokens and 64 new ones"),
        (["generate", WINDOWED, "--prompt", "w1 \ud83d"], "character 4 of the text"),
        (["generate", WINDOWED, "--prompt", "w1 \udcff", "--chat"], "character 4 of the text"),
    ],
)
def test_bad_input(cli, words, message):
    result = cli(*words)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_a_generation_may_fill_the_window(cli):
    assert cli("generate", WINDOWED, "--prompt", "w1 " * 62, "--max_new_tokens", 3).status == 0


@pytest.mark.parametrize("template", ["{% if %}", "{{ 1 / 0 }}", "{{ raise_exception('no') }}"])
def test_a_broken_template(cli, files, template):
    (files.checkpoint / "chat_template.jinja").write_text(template)
    result = cli("generate", files.checkpoint, "--chat", "--prompt", "w1")
    assert (result.status, "chat template" in result.err) == (2, True)


def test_a_text_is_read_only_as_far_as_it_is_used(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "model_runners", lambda model, _: [model_runner(model)])
    monkeypatch.setattr(checkpoints, "add_export_runs", lambda *_: None)
    for content, prompt in ((b"w3 w4 " * 10**5 + b"\xff", None), (b"w3 w4 w3\n", "w3 w4 w3\n")):
        (tmp_path / "text").write_bytes(content)
        report = json.loads(cli("verify", WINDOWED, "--text", tmp_path / "text", "--tokens", 3, "--json").out)
        assert (report["input_hash"], report["prompt"]) == (get_hash(torch.tensor([[3, 4, 3]])), prompt)


def test_the_models_generation_settings_are_not_used(cli, files):
    def tokens():
        return json.loads(cli("generate", files.checkpoint, "--prompt=w1", "--max_new_tokens=5", "--json").out)[
            "tokens"
        ]

    expected = tokens()
    settings = {"suppress_tokens": expected, "num_beams": 3, "max_time": 1e-9}
    (files.checkpoint / "generation_config.json").write_text(json.dumps(settings))
    assert tokens() == expected
