"""A kill or a full disk leaves the old output or the new one, whole."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from itertools import count

import onnxruntime
import pytest
import torch
from helpers import ROOT, listing, needs_linux, onnx_logits

from samebits.convert import convert, load
from samebits.convert.hub import read_tokenizer
from samebits.convert.sources.factor_files import find_factors, read_factors
from samebits.convert.staging import staged_folder
from samebits.convert.staging.kinds import CHECKPOINT, LAYERS, LEGACY, ONNX
from samebits.convert.staging.records import earlier_files
from samebits.sparse_ops import BadInput
from samebits.verify import get_hash

RELEASED = ROOT / "tests/released/0.1.0"
CHANGES = {"os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir"}


def was_killed(step, work):
    """Runs `work` in a child that is killed just before its `step`th change to the file system."""
    if (child := os.fork()) == 0:
        seen = count()
        sys.addaudithook(lambda event, _: event in CHANGES and next(seen) == step and os.kill(os.getpid(), 9))
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def read_checkpoint(folder):
    return get_hash(load(folder)), getattr(read_tokenizer(folder), "chat_template", None)


def read_export(folder):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.graph_optimization_level = 1, onnxruntime.GraphOptimizationLevel(0)
    return get_hash(onnx_logits(onnxruntime.InferenceSession(folder / "model.onnx", options), torch.tensor([[1, 2]])))


def read_legacy(folder):
    return {name: get_hash(read_factors(x).dense()) for name, x in find_factors(folder, None).items()}


# Each kind's reader, and an old and a new output as a folder and patterns. Each has files that the other lacks.
OUTPUTS = {
    "checkpoint": (
        CHECKPOINT,
        read_checkpoint,
        ("checkpoints/qwen3-dense-8", "config.json", "samebits*", "tok*", "chat*"),
        ("tuned", "*config.json", "samebits*", "tok*"),
    ),
    "onnx": (ONNX, read_export, ("onnx/mistral-dense-8", "*"), ("onnx/qwen3-sparse-8", "*")),
    "legacy": (LEGACY, read_legacy, ("legacy", "0/*.[kq]_proj/*"), ("legacy", "0/*.[qv]_proj/*")),
    "layers": (LAYERS, lambda x: get_hash(load(x)), ("layers/factors", "0/*.q_proj"), ("layers/factors", "1/*.v_proj")),
}


def write(target, kind, source, *patterns):
    with staged_folder(target, True, kind) as folder:
        for path in (path for pattern in patterns for path in (RELEASED / source).glob(pattern)):
            (copy := folder / path.relative_to(RELEASED / source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def refuse_links(*_, **__):
    raise OSError(errno.EPERM, "this file system has no links")


def states_during(work, folder, copies):
    """A copy of the folder as a kill would leave it before each change to the file system, and at the end."""
    states, copying = [], []

    def copy():
        copying.append(True)
        states.append(shutil.copytree(folder, copies / str(len(states)), symlinks=True))
        copying.clear()

    def watched(change):
        return lambda *args, **kwargs: (copying or copy(), change(*args, **kwargs))[1]

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "link", "symlink", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        work()
    copy()
    return states


@pytest.mark.parametrize(("name", "links"), [*((name, True) for name in OUTPUTS), ("legacy", False)])
def test_a_kill_at_each_step(tmp_path, monkeypatch, name, links):
    (kind, read, old, new), target = OUTPUTS[name], tmp_path / "out"
    mine = ["0/notes.txt", "runs/1/log"]
    for path in mine:
        (target / path).parent.mkdir(parents=True)
        (target / path).write_text(path)
    monkeypatch.chdir(target / "runs")
    if not links:
        monkeypatch.setattr(os, "symlink", refuse_links)
    whole, readings, seen = [], [], []
    for version in (new, old):
        write(target, kind, *version)
        whole.append(listing(target))
        readings.append(read(target))

    for state in states_during(lambda: write(target, kind, *new), target, tmp_path / "copies"):
        assert [(state / path).read_text() for path in mine] == mine
        try:
            seen.append(readings.index(read(state)))
        except BadInput as error:
            assert not links and "run that command again" in str(error)
        with suppress(KeyboardInterrupt), staged_folder(state, True, kind):  # the next run tidies up, whatever its end
            raise KeyboardInterrupt
        assert listing(state) in whole
        assert not any(path.is_symlink() for path in state.rglob("*"))
    assert (seen[0], seen[-1], sorted(seen, reverse=True)) == (1, 0, seen)
    assert (listing(target), os.listdir()) == (whole[0], ["1"])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_new_folder_shows_only_when_it_is_whole(tmp_path):
    kind, _, _, new = OUTPUTS["onnx"]
    for step in count():
        killed = was_killed(step, lambda: write(tmp_path / "out", kind, *new))
        assert not (tmp_path / "out").exists() or len(earlier_files(tmp_path / "out", kind)) == 3
        write(tmp_path / "out", kind, *new)
        assert os.listdir(tmp_path) == ["out"]
        shutil.rmtree(tmp_path / "out")
        if not killed:
            break
    assert step > 2


@pytest.mark.parametrize("room", [100, 1000, 3000, 20000])
@pytest.mark.parametrize("kind", ["checkpoint", "file", "layers", "onnx", "hf", "legacy"])
def test_a_full_disk(cli, files, kind, room):
    sources, out = ["convert", "--base_model", files.base, "--tensors_path", files.factors], files.root / "out"
    command = {
        "checkpoint": [*sources, "--output", out],
        "file": [*sources, "--torch_pt_path", out],
        "layers": [*sources, "--save_per_layer", out],
    }.get(kind, ["export", files.checkpoint, "--format", kind, "--output", out])
    fill_the_disk(cli, files, command, room // 3 if kind in ("layers", "legacy") else room)


@pytest.mark.parametrize("name", ["report.xlsx", "report.html", "report.csv", "receipt.json", "plot.png", "plot.pdf"])
def test_a_full_disk_under_a_single_file(cli, files, name):
    command = ["inspect"] if "plot" in name else ["verify", "--tokens", 2, "--onnx", files.onnx]
    fill_the_disk(cli, files, [*command, files.checkpoint, f"--{name.partition('.')[0]}", files.root / name], 900)


@needs_linux
def test_a_full_disk_under_the_printed_output():
    command = [sys.executable, "-m", "samebits.scripts.main", "inspect", RELEASED / "graph/model.onnx"]
    with open("/dev/full", "w") as full:
        assert subprocess.run(command, stdout=full, stderr=full).returncode == 2


def fill_the_disk(cli, files, command, room):
    """A limit on the size of files fails a write as a full disk does."""
    assert cli(*command).status == 0
    before, limits = listing(files.root), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        result = cli(*command, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.status, "File too large" in result.err) == (2, True), result.err
    assert listing(files.root) == before


def test_the_working_directory_is_not_swapped_away(files, monkeypatch):
    monkeypatch.chdir(files.checkpoint)
    convert(files.base, None, ".", overwrite=True)
    assert "samebits.json" in os.listdir()
