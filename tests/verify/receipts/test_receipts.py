import json

import pytest
from helpers import edit_json

from samebits.convert import convert
from samebits.convert.checkpoint import storage
from samebits.verify.receipts import replay


@pytest.fixture
def replayed(cli, files):
    def run(*options, ckpt=files.checkpoint):
        result = cli("verify", ckpt, "--replay", files.root / "receipt.json", "--json", *options)
        report = json.loads(result.out)
        assert result.status == (0 if report["ok"] else 1)
        return report

    return run


@pytest.fixture(params=["verify", "generate"])
def receipt(request, cli, files):
    path = files.root / "receipt.json"
    options = ["--chat", "--seed", 3, "--top_p", 0.9, "--max_new_tokens", 20] if request.param == "generate" else []
    assert cli(request.param, files.checkpoint, "--prompt", "w4 w5 w6", "--receipt", path, *options).status == 0
    return path


def test_it_replays_however_the_model_is_stored(receipt, replayed, files, monkeypatch):
    content = json.loads(receipt.read_text())
    assert {"torch", "python"} < content["software"].keys()
    assert "model.layers.1" in content["layers"]
    monkeypatch.setattr(storage, "SHARD_BYTES", 10000)
    convert(files.base, files.factors, files.root / "sharded")
    receipt.write_bytes(b"\xef\xbb\xbf" + receipt.read_bytes().replace(b"\n", b"\r\n"))
    report = replayed(ckpt=files.root / "sharded")
    assert (report["ok"], report["differs"], report["output_hash"]) == (True, None, content["output_hash"])


def test_it_says_what_differs(receipt, replayed, files):
    original, content = receipt.read_text(), json.loads(receipt.read_text())
    for changes, what in [
        ({"input_ids": [*content["input_ids"][:-1], 9]}, "input"),
        ({"prompt": "w4 w5 w9"}, "input"),
        ({"output_hash": "0" * 64}, "computation"),
        ({"layers": content["layers"] | {"no.such.module": "0" * 64}}, "computation"),
        ({"layers": content["layers"] | dict.fromkeys(["model.norm", "model.layers.1"], "0" * 64)}, "computation"),
    ]:
        receipt.write_text(original)
        edit_json(receipt, **changes)
        report = replayed("--reproducer", files.root / "case.safetensors", "--overwrite")
        assert (report["ok"], report["differs"]) == (False, what)
    assert report["partings"][0]["module"] == "model.layers.1"
    convert(files.base, None, files.checkpoint, overwrite=True)
    assert replayed()["differs"] == "model"


@pytest.mark.parametrize("receipt", ["generate"], indirect=True)
def test_a_forged_generation(receipt, replayed, monkeypatch):
    original, content = receipt.read_text(), json.loads(receipt.read_text())
    passes, prefill = [], replay.prefill
    monkeypatch.setattr(replay, "prefill", lambda *arguments: passes.append(1) or prefill(*arguments))
    assert replayed()["ok"]
    assert passes == [1]
    tokens = content["new_tokens"]
    for changes, cause in [
        ({"new_tokens": [*tokens[:-1], tokens[-1] ^ 1]}, f"as new token {len(tokens) - 1}"),
        ({"sampling": content["sampling"] | {"seed": 4}}, "the sampler picks"),
        ({"text": "I never said that"}, "text is not what its tokens spell"),
    ]:
        receipt.write_text(original)
        edit_json(receipt, **changes)
        assert cause in replayed()["problems"][0]


@pytest.mark.parametrize("receipt", ["generate"], indirect=True)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"receipt_version": 3}, "upgrade samebits"),
        ({"input_ids": [1.5]}, "input_ids"),
        ({"new_tokens": []}, "new_tokens"),
        ({"layers": None}, "layers"),
        ({"sampling": {"heat": 1}}, "sampling"),
    ],
)
def test_a_malformed_receipt(receipt, cli, files, changes, message):
    edit_json(receipt, **changes)
    result = cli("verify", files.checkpoint, "--replay", receipt)
    assert result.status == 2
    assert message in result.err


def test_a_failure_writes_no_receipt_and_replaces_none(cli, files):
    path = files.root / "receipt.json"
    assert cli("verify", files.checkpoint, "--receipt", path, "--expect", "0" * 64).status == 1
    assert not path.exists()
    path.write_text("mine")
    assert cli("generate", files.checkpoint, "--prompt", "w1", "--receipt", path).status == 2
    assert path.read_text() == "mine"
