"""`eval`'s own figures are right, and the same on every machine."""

import json
import math

import pytest
import torch
from helpers import edit_tensors

from samebits.convert import convert, load
from samebits.sparse_ops import BadInput, seeded
from samebits.verify.quality import evaluation
from samebits.verify.quality.evaluation import evaluate

IDS = seeded.integers((300,), 64, 0)


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(" ".join(f"w{i}" for i in IDS.tolist()))
    return path


def test_the_perplexity_is_pinned(files, text, monkeypatch):
    found, windows = evaluate(files.checkpoint, text, context=100, windows=2), IDS[:200].view(2, 100)
    logits = load(files.checkpoint)(windows[:, :-1]).logits.double()
    loss = float(torch.nn.functional.cross_entropy(logits.mT, windows[:, 1:]))
    assert (found.tokens, found.perplexity) == (198, pytest.approx(math.exp(loss), rel=1e-6))
    assert found.perplexity.hex() == "0x1.926eefa60c1d8p+6"
    monkeypatch.setattr(evaluation, "ROWS", 7)
    assert evaluate(files.checkpoint, text, context=100, windows=2) == found


def test_a_huge_loss(files, text, cli):
    edit_tensors(files.base / "model.safetensors", lambda x: x["model.norm.weight"].mul_(1e6))
    convert(files.base, None, files.root / "ruined")
    command = ("eval", files.root / "ruined", "--text", text, "--base_model", files.base)
    figures = json.loads(cli(*command, "--json").out, parse_constant=pytest.fail)
    assert (figures["perplexity"], figures["base_perplexity"]) == (None, None)
    assert figures["loss"] == pytest.approx(figures["base_loss"], rel=1e-3)
    assert f"perplexity exp({figures['loss']:.6g})" in cli(*command).out


def test_a_context_past_the_limit(files, text, monkeypatch):
    assert evaluate(files.checkpoint, text, context=10**12).context == 300
    monkeypatch.setattr("samebits.sparse_ops.arithmetic.MAX_KEYS", 100)
    with pytest.raises(BadInput, match="--context 200: 199 tokens are more than the limit"):
        evaluate(files.checkpoint, text, context=200)
