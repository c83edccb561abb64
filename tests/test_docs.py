"""The manual's examples run, on a tiny model that stands in for the ones that they name."""

import io
import re
import runpy
import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
from helpers import OTHERS, ROOT
from onnx_models import write_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from samebits.scripts.main import make_parser
from samebits.sparse_ops import seeded

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Only their options are checked: they take minutes, or hardware, and tests of their own run the same commands.
MEASUREMENTS = ("quality.md", "performance.md")
NOT_HERE = r"^samebits (bench|serve)|OpenAI|optimum|t5-small|MiniLM|^torchrun|--expect HASH" + "|cuda" * (
    not torch.cuda.is_available()
)
OUTPUTS = ("--output", "--receipt", "--plot")


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def folder(files, monkeypatch):
    monkeypatch.chdir(files.root)
    shutil.copytree(files.base, "HuggingFaceTB/SmolLM2-135M")
    shutil.copytree(files.checkpoint, "ckpt")
    shutil.copytree(files.checkpoint, "small")
    shutil.copy(OTHERS / "gguf/qwen2.gguf", "model.gguf")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(files.base), peft.LoraConfig()).save_pretrained("my-lora")
    Path("questions.jsonl").write_text('"w1"\n{"prompt": "w2"}\n')
    monkeypatch.setattr("sys.stdin", io.StringIO("/exit"))
    save_file({"input.0": torch.ones(1, 2, 48)}, "reproducer.safetensors")
    graph = "classifier (float[N, 8] x) => (float[N, 3] y) { y = MatMul(x, w) }"
    write_model(files.root, graph, {"w": seeded.uniform((8, 3), 0)})
    for name in ("train.txt", "wiki.test.raw", "wiki.valid.raw"):
        Path(name).write_text(" ".join(f"w{i}" for i in seeded.integers((1100,), 64, name).tolist()))


def run_line(line, cli, only_options):
    words = shlex.split(
        re.sub(r"^(torchrun .*scripts\.main|SAMEBITS_ISA=\w+ samebits)", "samebits", line), comments=True
    )
    if words[0] == "python" and only_options:
        assert (ROOT / words[1]).exists()
    elif words[0] == "python":
        assert runpy.run_path(ROOT / words[1])["main"](words[2:]) == 0
    elif words[0] != "samebits":
        assert (ROOT / words[0]).exists() or f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
    elif only_options or re.search(NOT_HERE, line):
        make_parser().parse_args(words[1:])
    else:
        for option in set(OUTPUTS) & set(words):
            shutil.rmtree(words[words.index(option) + 1], ignore_errors=True)
        shorter = ["--steps", 2] * (words[1] == "finetune" and "--replay" not in words)
        shorter += ["--bits", 8, "--samples", 2, "--context", 32] * (words[1] == "quantize")
        shorter += ["--windows", 2] * ("--windows" in words)
        result = cli(*words[1:], *shorter)
        assert result.status == 0, (line, result.err)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, folder, cli):
    for language, text in examples(page):
        if language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                run_line(line, cli, page.name in MEASUREMENTS)
        elif re.search(NOT_HERE, re.sub("#.*", "", text)) or ("lm_eval" in text):  # whose tasks need the network
            compile(text, page.name, "exec")
        else:
            exec(text, {"batches": [(torch.ones(2, 8), torch.tensor([0, 2]))]})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")  # it may be a picture
        headings = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in re.findall(r"(?m)^#+ (.*)", text)]
        assert not heading or heading in headings, (target, heading)
