"""`.ci/gpu`, with a stand-in for Python that answers as each test tells it to."""

import os
import re
import subprocess

import pytest
from helpers import ROOT

STEPS = ["gpu", "build", "selftest", "kernels", "models", "others", "selection", "layers", "decoding", "machine-code"]


@pytest.fixture
def run(tmp_path):
    def run(answers, *steps, seconds=100):
        """Gives the status, and the first word of each step's line in the summary."""
        (python := tmp_path / "python").write_text(f'#!/bin/sh\ncase "$*" in {answers} *) echo 3 passed ;; esac\n')
        python.chmod(0o755)
        environment = os.environ | {"PYTHON": str(python), "STEP_SECONDS": str(seconds)}
        command = [ROOT / ".ci/gpu", *steps]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, start_new_session=True)
        return done.returncode, dict(re.findall(r"(?m)^(\S+) +(\w+)", done.stdout.partition("== summary")[2]))

    return run


@pytest.mark.parametrize(
    ("answers", "unusual"),
    [
        ("", {}),
        ("*main\\ selftest) exit 1 ;; *tests/convert*) exit 5 ;;", {"selftest": "FAILED", "others": "FAILED"}),
        ("*gpu_problem*) exit 1 ;;", {"selftest": "FAILED"}),
        ("*/test_models.py) echo 31 skipped in 1s ;;", {"models": "FAILED"}),
        ("*tests/convert*) echo SKIPPED x.py: there is no GPU; echo 1 passed, 4 skipped ;;", {"others": "FAILED"}),
        ("*tests/convert*) echo 4 passed, 1 skipped ;;", {}),
        ("*pip*) exit 1 ;;", {"build": "FAILED"} | dict.fromkeys(STEPS[2:], "NOT")),
        ("*get_device_name*) exit 1 ;;", {"gpu": "FAILED"} | dict.fromkeys(STEPS[1:], "NOT")),
    ],
)
def test_every_step_is_summed_up(run, answers, unusual):
    assert run(answers) == (int(bool(unusual)), dict.fromkeys(STEPS, "passed") | unusual)


def test_steps_are_chosen_by_name(run):
    assert run("", "layers", "models") == (0, dict.fromkeys(["gpu", "build", "layers", "models"], "passed"))
    assert run("", "model") == (2, {})


def test_a_step_that_hangs_does_not_stop_the_next(run):
    status, results = run("*time_selection*) sleep 100 ;;", "selection", "layers", seconds=2)
    assert (status, results["selection"], results["layers"]) == (1, "TIMED", "passed")


def test_an_interrupted_run_is_summed_up(run):
    script = "$(cut -d ' ' -f 4 /proc/$PPID/stat)"  # the parent of the stand-in's `timeout`; it leads its own group
    status, results = run(f"*/test_models.py) kill -TERM -{script}; sleep 100 ;;", "models", "layers")
    assert (status, results["models"], results["layers"]) == (1, "INTERRUPTED", "NOT")


def test_the_files_that_it_names_exist():
    names = re.findall(r"\$here/(\S+)", (ROOT / ".ci/gpu").read_text())
    assert (
        {"test_models.py", "time_selection.py"} <= set(names) <= set(os.listdir(ROOT / "tests/sparse_ops/backends/gpu"))
    )
