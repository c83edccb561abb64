"""A kill or a full disk leaves the old output or the new one, whole."""

import os
import resource
import shutil
import signal
import sys
from itertools import count

import pytest
from helpers import listing

from samebits.convert import convert
from samebits.convert.staging import staged_folder

CHANGES = {"os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "ctypes.dlsym"}


def visible(folder):
    return {name: x for name, x in listing(folder).items() if ".samebits-partial-" not in name}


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


def write(target, text):
    with staged_folder(target, True, ("marker", "part*")) as folder:
        for name in ("marker", "part", f"part {text}"):
            (folder / name).write_text(text)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("beside", ["nothing", "a file", "a folder"])
def test_a_kill_at_each_step(tmp_path, beside):
    target, outcomes = tmp_path / "out", []
    for step in count():
        shutil.rmtree(target, ignore_errors=True)
        write(target, "old")
        if beside != "nothing":
            (target / "mine").mkdir() if beside == "a folder" else (target / "mine").write_text("mine")
        old = visible(target)
        killed = was_killed(step, lambda: write(target, "new"))
        outcomes.append(visible(target))
        if beside == "a folder" and "marker" not in outcomes[-1]:  # entries move singly, and none is lost
            assert sorted(x.name for x in target.rglob("*") if x.is_file() and x.read_text() == "old") == sorted(
                old.keys() - {"mine"}
            )
            outcomes.pop()
        if not killed:
            break
    assert step > 8
    assert outcomes[-1] == {name.replace("old", "new"): x and x.replace(b"old", b"new") for name, x in old.items()}
    assert all(outcome in (old, outcomes[-1]) for outcome in outcomes)


@pytest.mark.parametrize("room", [100, 3000, 20000])
@pytest.mark.parametrize("kind", ["checkpoint", "file", "layers", "onnx", "hf", "legacy"])
def test_a_full_disk(cli, files, kind, room):
    """A limit on the size of files fails a write as a full disk does."""
    sources, out = ["convert", "--base_model", files.base, "--tensors_path", files.factors], files.root / "out"
    command = {
        "checkpoint": [*sources, "--output", out],
        "file": [*sources, "--torch_pt_path", out],
        "layers": [*sources, "--save_per_layer", out],
    }.get(kind, ["export", files.checkpoint, "--format", kind, "--output", out])
    assert cli(*command).status == 0
    before, limits = listing(files.root), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room // 3 if kind in ("layers", "legacy") else room, limits[1]))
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
