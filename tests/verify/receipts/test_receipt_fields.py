"""Each field of each kind of receipt is compared, refused, or said not to be compared."""

import copy
import json
import shutil
from datetime import datetime

import pytest
from helpers import ROOT, edit_json
from onnx_models import write_model
from torch import nn

from samebits.convert.finetune import Differs, TrainingReceipt
from samebits.convert.text import requests
from samebits.sparse_ops import BadInput
from samebits.sparse_ops.model import decoder
from samebits.verify.receipts import first_prompts, replay
from samebits.verify.runners import model_runner

OLD = ROOT / "tests/released/0.1.0"
LLAMA = OLD / "checkpoints/llama-sparse-16"
FREE = ("software", "hardware", "seconds")
GONE = object()


def other(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return "w9 " + value
    return {int: lambda: value + 1, float: lambda: value / 2 + 0.01}.get(type(value), lambda: "w9")()


def edits(value, path=()):
    """Paths, and what to put there. Of a long list or table, only the ends are edited."""
    if path:
        yield from ((path, new) for new in (GONE, None, other(value)) if new is not value)
    if isinstance(value, dict | list) and not set(path) & set(FREE):
        keys = list(value) if isinstance(value, dict) else list(range(len(value)))
        yield (*path, "added" if isinstance(value, dict) else len(value)), 1
        for key in keys if len(path) == 0 or path[0] in ("sampling", "settings") else keys[:1] + keys[1:][-1:]:
            yield from edits(value[key], (*path, key))


def edited(content, path, new):
    holder = content = copy.deepcopy(content)
    for key in path[:-1]:
        holder = holder[key]
    if new is GONE:
        del holder[path[-1]]
    elif isinstance(holder, list):
        holder[path[-1] : path[-1] + 1] = [new]
    else:
        holder[path[-1]] = new
    return content


def unnoticed(original, file, passes):
    """The edits with which a receipt still passes. No other reader would see the first of a repeated key."""
    content = json.loads(original.read_text())

    def passes_as(text):
        file.write_text(text)
        return passes()

    assert passes_as(json.dumps(content))
    assert not passes_as('{"output_hash": "0", ' + json.dumps(content)[1:])
    return {
        (".".join(map(str, path)), new)
        for path, new in edits(content)
        if passes_as(json.dumps(edited(content, path, new)))
    }


@pytest.fixture
def replays(cli, tmp_path, monkeypatch):
    """On the reference alone, since other tests cover the runners."""
    monkeypatch.setattr(replay, "model_runners", lambda model, _: [model_runner(model)])
    monkeypatch.setattr(replay, "add_export_runs", lambda *_: None)

    def run(subject=LLAMA, receipt=tmp_path / "receipt.json"):
        result = cli(
            "verify",
            subject,
            "--replay",
            receipt,
            *["--reproducer", tmp_path / "case"] * subject.is_dir(),
            "--overwrite",
        )
        assert result.status in (0, 1, 2), result.err
        return result

    return run


def test_a_verification(replays, tmp_path):
    original = OLD / "receipts/verification-of-a-prompt.json"
    assert unnoticed(original, tmp_path / "receipt.json", lambda: replays().status == 0) == {("prompt", None)}
    edit_json(shutil.copyfile(original, tmp_path / "receipt.json"), prompt=None)
    assert "not compared: software; hardware; any text" in replays().out


def test_a_generation(cli, replays, tmp_path):
    options = ["--prompt", "w4 w5", "--chat", "--seed", 3, "--top_p", 0.9, "--top_k", 3, "--max_new_tokens", 12]
    original = tmp_path / "original.json"
    assert cli("generate", LLAMA, *options, "--receipt", original).status == 0
    found = unnoticed(original, tmp_path / "receipt.json", lambda: replays().status == 0)
    # Each of the others makes another request, which has this very answer.
    settings = {f"sampling.{name}" for name in ("min_p", "presence_penalty", "frequency_penalty")}
    assert {"seconds"} <= {path for path, _ in found} <= {"seconds", "parallel_tool_calls", *settings}
    assert "not compared: software; hardware; seconds\n" in replays(receipt=original).out


def test_a_graph(replays, tmp_path):
    def passes():
        return replays(OLD / "graph/model.onnx").status == 0

    assert not unnoticed(OLD / "receipts/graph.json", tmp_path / "receipt.json", passes)


def test_a_fine_tuning(tmp_path):
    run = TrainingReceipt.read(original := OLD / "tuned/finetune.json")

    def passes():
        try:
            claimed = TrainingReceipt.read(tmp_path / "receipt.json")
            run.check_against(claimed)
        except (BadInput, Differs):
            return False
        return True

    assert not unnoticed(original, tmp_path / "receipt.json", passes)


@pytest.mark.parametrize("name", ["verification", "generation"])
def test_a_later_submodule_is_not_needed_but_the_old_ones_are(replays, tmp_path, monkeypatch, name):
    def forward(self, x):
        return self.later(earlier(self, x))

    def init(self, **layers):
        start(self, **layers)
        self.later = nn.Identity()

    start, earlier = decoder.MLP.__init__, decoder.MLP.forward
    monkeypatch.setattr(decoder.MLP, "__init__", init)
    monkeypatch.setattr(decoder.MLP, "forward", forward)
    receipt = shutil.copyfile(OLD / f"receipts/{name}.json", tmp_path / "receipt.json")
    assert replays().status == 0
    layers = json.loads(receipt.read_text())["layers"]
    for kept in ({}, {key: x for key, x in layers.items() if not key.startswith("model.layers.1")}):
        edit_json(receipt, layers=kept)
        assert "the receipt has no hash for" in replays().out


def test_the_end_tokens_count(cli, replays, files):
    def end_at(tokens):
        (files.checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": tokens}))

    def write(name):
        assert (
            cli("generate", files.checkpoint, "--prompt=w4", "--seed=1", "--max_new_tokens=6", "--receipt", name).status
            == 0
        )
        return json.loads(name.read_text())["new_tokens"]

    end_at(None)
    tokens = write(whole := files.root / "whole.json")
    end_at([tokens[2]])
    short = files.root / "short.json"
    assert write(short) == tokens[:3]
    assert replays(files.checkpoint, short).status == 0
    assert f"the model differs: its end tokens are [{tokens[2]}], not []" in replays(files.checkpoint, whole).out
    edit_json(whole, end_tokens=[tokens[2]])
    assert "ends after 3 new tokens, but the receipt goes on" in replays(files.checkpoint, whole).out
    end_at(None)
    edit_json(short, end_tokens=[])
    assert "stops short" in replays(files.checkpoint, short).out


@pytest.mark.parametrize(("form", "old_replays"), [("w%d w%-m", True), ("w%-H w%-d", False)])
def test_a_template_that_prints_the_date(cli, replays, files, monkeypatch, form, old_replays):
    class Then(datetime):
        @classmethod
        def now(cls):
            return cls(2026, 11, 23, 17, 5)

    (files.checkpoint / "chat_template.jinja").write_text(
        f"{{{{ strftime_now('{form}') }}}} {{{{ messages[0].content }}}}"
    )
    receipt = files.root / "receipt.json"
    monkeypatch.setattr(first_prompts, "FIRST_YEAR", datetime.now().year + 1)  # one year is quicker to search
    with monkeypatch.context() as past:
        past.setattr(requests, "datetime", Then)
        cli("generate", files.checkpoint, "--chat", "--prompt=w4", "--max_new_tokens=2", "--receipt", receipt)
    content = json.loads(receipt.read_text())
    assert content["date"] == "2026-11-23 17:05:00"

    def result(given):
        receipt.write_text(json.dumps(given))
        return replays(files.checkpoint, receipt)

    dates = (content["date"], "2026-11-24 17:05:00", None, "yesterday")
    assert [result(content | {"date": date}).status for date in dates] == [0, 1, 1, 2]
    first = json.loads((OLD / "receipts/generation.json").read_text())
    old = {key: content[key] for key in first} | {
        "receipt_version": 1,
        "sampling": first["sampling"] | {"temperature": 0},
    }
    assert (result(old).status == 0) == old_replays
    assert "which 0.1.0 did not record, and no day" in result(old | {"prompt": "w5"}).out


def test_a_result_that_a_release_got_wrong(cli, replays, tmp_path):
    path = write_model(tmp_path, "g (int64[2] x) => (int64[2] z) { y = Pow(x, x)  z = Neg(y) }", {})
    receipt = tmp_path / "receipt.json"
    assert cli("verify", path, "--receipt", receipt).status == 0
    nodes = json.loads(receipt.read_text())["nodes"]
    for release, node, blamed in (("0.1.0", "Pow 'y'", True), ("0.1.0", "Neg 'z'", False), ("0.2.0", "Pow 'y'", False)):
        edit_json(receipt, nodes=nodes | {node: "0"}, software={"samebits": release})
        result = replays(path)
        assert (result.status, node in result.out, "computed wrongly" in result.out) == (1, True, blamed)
