import csv
from html.parser import HTMLParser

import openpyxl
import pytest
import torch

from samebits.convert import load
from samebits.verify import get_hash

PROMPTS = ['=cmd|" /C calc"!A0 <script>alert(1)</script>', "{=1+1}"]


@pytest.fixture
def report(cli, files):
    def write(name, prompt):
        assert cli("verify", files.checkpoint, f"--prompt={prompt}", "--report", files.root / name).status == 0
        return files.root / name

    return write


def test_csv(report):
    with report("report.csv", PROMPTS[0]).open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    facts = {row["item"]: row["value"] for row in rows if row["table"] == "Verdict"}
    assert (facts["verdict"], facts["prompt"]) == ("OK", f"'{PROMPTS[0]}")
    assert {row["hash"] for row in rows if row["table"] == "Runs"} == {facts["output hash"]}
    assert sum(0 < float(row["error"]) < 1e-3 for row in rows if row["table"] == "Layers") == 15


@pytest.mark.parametrize("prompt", PROMPTS)
def test_xlsx(report, files, prompt):
    book = openpyxl.load_workbook(report("report.xlsx", prompt))
    assert book.sheetnames == ["Verdict", "Runs", "Layers"]
    assert (book["Verdict"]["B6"].value, book["Verdict"]["B6"].data_type) == (prompt, "s")
    facts = dict(book["Verdict"].values)
    assert (facts["model"], facts["torch version"]) == (str(files.checkpoint), torch.__version__)
    assert facts["processor"]


def test_html(report):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed(report("report.html", PROMPTS[0]).read_text(encoding="utf-8"))
    assert PROMPTS[0] in texts
    assert not any(tag in ("script", "link") for tag, _ in tags)
    assert [x["src"][:19] for _, x in tags if "src" in x] == ["data:image/svg+xml;"] * 2


@pytest.mark.parametrize("subject", ["checkpoint", "factors", "onnx", "onnx/model.onnx"])
def test_inspect(cli, files, subject):
    result = cli(
        "inspect", files.root / subject, "--plot", files.root / "plot.png", *["--layers"] * (subject == "factors")
    )
    model = load(files.checkpoint)
    expected = {"checkpoint": get_hash(model), "factors": f"{model.model.layers[0].mlp.up_proj.density:.1%}"}
    assert expected.get(subject, "2 Attend") in result.out
    assert (files.root / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("arguments", [["base"], ["nothing"], ["checkpoint", "--plot", "x.png", "--layer", "9/mlp"]])
def test_inspect_refuses(cli, files, monkeypatch, arguments):
    monkeypatch.chdir(files.root)
    assert cli("inspect", *arguments).status == 2
