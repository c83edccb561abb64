"""Every command that can use a GPU does: the machine's own if it has one, and else a pretend one."""

import csv
import io
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib.util import find_spec
from urllib.request import Request, urlopen

import pytest
import torch
from pretend_gpu import pretend_gpu
from triton_backend import DEVICE, Triton

from samebits.convert import load
from samebits.scripts.main import COMMANDS
from samebits.sparse_ops import seeded
from samebits.verify import get_hash
from samebits.verify.bench import products, timing


def allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


@pytest.fixture
def on_gpu(cli, monkeypatch):
    """Runs a command, which must succeed, and unless it is all `in_torch`, with the GPU's kernels."""
    used, note = [], Triton.note
    monkeypatch.setattr(Triton, "note", lambda backend, *kernels: used.append(note(backend, *kernels)))

    def run(*arguments, in_torch=False):
        used.clear()
        with nullcontext() if DEVICE == "cuda" else pretend_gpu():
            before, result, after = allocations(), cli(*arguments), allocations()
        assert result.status == 0, result.err
        assert after > before
        assert used or in_torch
        return result.out

    return run


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(" ".join(f"w{i}" for i in seeded.integers((600,), 64, 0).tolist()))
    return path


def test_no_command_is_left_out():
    on_the_host = {"convert", "export", "inspect_files", "demo"}
    names = {command.__name__.rpartition(".")[2] for command in COMMANDS}
    assert {name for name in names if f"test_{name}" not in globals()} == on_the_host


@pytest.mark.skipif(DEVICE == "cuda", reason="a real GPU keeps these rules itself")
def test_the_pretend_gpu_keeps_cudas_rules():
    with pretend_gpu():
        host, there = torch.ones(2, 2), torch.ones(2, 2, device="cuda")
        assert [x.device.type for x in (there[0] + host[0, 0], there.cpu(), host.to(there), host)] == [
            "cuda",
            "cpu",
        ] * 2
        for mistake in (
            there.numpy,
            lambda: there + host,
            lambda: host[there.long()],
            lambda: there.int() @ there.int(),
        ):
            with pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda"):
                mistake()


def test_selftest(on_gpu):
    assert "Triton on cuda:0" in on_gpu("selftest")


@pytest.mark.parametrize("devices", ["cpu,cuda", "cuda"])
def test_verify(on_gpu, files, devices):
    sources = ["--base_model", files.base, "--tensors_path", files.factors]
    report = json.loads(on_gpu("verify", files.checkpoint, "--devices", devices, *sources, "--json"))
    runs = {(run["runner"], run["device"]): run for run in report["runs"]}
    assert {("dense reference", "cuda:0"), ("Triton", "cuda:0"), ("ONNX Runtime", "cpu")} < runs.keys()
    assert (("dense reference", "cpu") in runs) == ("cpu" in devices)
    assert ("CUDA graph" in runs["Triton, cached decoding", "cuda:0"]["kernel"]) == (DEVICE == "cuda")


def test_generate(cli, on_gpu, files):
    options = ["generate", files.checkpoint, "--prompt", "w1 w2", "--seed", 3, "--max_new_tokens", 20]
    assert on_gpu(*options, "--device", "cuda", "--receipt", files.root / "receipt.json") == cli(*options).out
    replay = json.loads(on_gpu("verify", files.checkpoint, "--replay", files.root / "receipt.json", "--json"))
    assert [run["device"] for run in replay["runs"]][:2] == ["cpu", "cuda:0"]


def test_chat(cli, on_gpu, talker, monkeypatch):
    def typed():
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"hello\nmore\n")))
        return "chat", talker.model, "--draft", talker.draft, "--seed", 2, "--max_new_tokens", 12

    assert on_gpu(*typed(), "--device", "cuda") == cli(*typed()).out


@pytest.mark.skipif(not find_spec("fastapi"), reason="the server needs fastapi")
def test_serve(cli, on_gpu, talker, monkeypatch):
    from samebits.verify.server import running

    def ask(port):
        body = json.dumps({"model": "model", "prompt": "hello", "temperature": 0, "max_tokens": 9}).encode()
        try:
            request = Request(f"http://127.0.0.1:{port}/v1/completions", body, {"Content-Type": "application/json"})
            with urlopen(request, timeout=60) as response:
                return json.load(response)["choices"][0]["text"]
        finally:
            signal.raise_signal(signal.SIGTERM)

    def serve_one(service, bound, ready, serve=running.serve):
        serve(service, bound, lambda: answers.append(pool.submit(ask, bound.getsockname()[1])))

    answers = []
    monkeypatch.setattr(running, "serve", serve_one)
    with ThreadPoolExecutor(1) as pool:
        on_gpu("serve", talker.model, "--port", 0, "--device", "cuda")
        cli("serve", talker.model, "--port", 0)
    assert answers[0].result() == answers[1].result() != ""


def test_eval(cli, on_gpu, files, text):
    options = ["eval", files.checkpoint, "--text", text, "--base_model", files.base, "--json"]
    assert on_gpu(*options, "--device", "cuda") == cli(*options).out


def check_calibrated(command, cli, on_gpu, files, text):
    """It is ordinary floating point, so only the quality is the same."""
    options = [*command, "--base_model", files.base, "--calibration", text, "--samples", 8, "--context", 64]
    on_gpu(*options, "--device", "cuda", "--output", files.root / "cuda", in_torch=True)
    assert cli(*options, "--device", "cpu", "--output", files.root / "cpu").status == 0
    scoring = ["--text", text, "--base_model", files.base, "--json"]
    there, here = (json.loads(on_gpu("eval", files.root / x, *scoring, "--device", "cuda")) for x in ("cuda", "cpu"))
    assert there["mean_kl"] == pytest.approx(here["mean_kl"], rel=0.3)


def test_compress(cli, on_gpu, files, text):
    check_calibrated(["compress"], cli, on_gpu, files, text)


def test_quantize(cli, on_gpu, files, text):
    check_calibrated(["quantize", "--bits", 6.5], cli, on_gpu, files, text)


def test_finetune(cli, on_gpu, files, text):
    options = ["finetune", files.checkpoint, "--text", text, "--steps", 2, "--context", 16, "--dropout", 0.1]
    on_gpu(*options, "--device", "cuda", "--output", files.root / "cuda", in_torch=True)
    assert cli(*options, "--output", files.root / "cpu").status == 0
    there, here, before = (get_hash(load(files.root / x)) for x in ("cuda", "cpu", "checkpoint"))
    assert there == here != before


def test_bench(on_gpu, files, monkeypatch):
    for module in (products, timing):
        monkeypatch.setattr(module, "rotation_bytes", lambda device: 1 << 16)
    options = [
        "--tokens",
        1,
        20,
        "--rounds",
        1,
        "--prompt_tokens",
        8,
        "--contexts",
        64,
        "--output",
        files.root / "x.csv",
    ]
    on_gpu("bench", files.checkpoint, "--device", "cuda", *options)
    with (files.root / "x.csv").open(encoding="utf-8-sig") as stream:
        peers = {row["runner"] for row in csv.DictReader(stream)} - {"samebits", "torch sparse CSR"}
    assert peers == {"cuBLAS float16", "transformers float16", "transformers float16, CUDA graph"}
