"""The core as built for other machines. Under qemu-user it gives the pinned hashes; for macOS it is only linked."""

import ctypes
import platform
import subprocess
import sys
import sysconfig
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import ROOT, require

from samebits.sparse_ops import Native, stable_randn, use_backend
from samebits.sparse_ops.general import functions, kernels
from samebits.verify import get_hash
from samebits.verify.inputs import seeded_ids
from samebits.verify.pinned import PINNED
from samebits.verify.runners import model_logits
from samebits.verify.selftest import hash_calls, operation_cases, small_model

NATIVE = ROOT / "sparse_ops" / "csrc"
FLAGS = [*(NATIVE / "compiler-flags").read_text().split(), f"-I{NATIVE}"]


class Remote(Native):
    """Sends each call to serve.cpp."""

    def __init__(self, process):
        super().__init__()
        self.process = process

    def run(self, code, buffers, shape):
        table = array("q", bytes(buffers))
        places = list(zip(table[::2], table[1::2], strict=True))
        for part in (
            bytes(array("q", shape)),
            bytes(code),
            bytes(table),
            *(ctypes.string_at(*x) if x[1] else b"" for x in places),
        ):
            self.process.stdin.write(bytes(array("q", [len(part)])) + part)
        self.process.stdin.flush()
        answer = self.process.stdout.read(8)
        assert answer, "the core stopped"
        self._used |= array("q", answer)[0]
        for address, size in places:
            ctypes.memmove(address, self.process.stdout.read(size), size)


def build(folder, *compiler):
    sources = [Path(__file__).with_name("serve.cpp"), *(x for x in NATIVE.rglob("*.cpp") if x.name != "module.cpp")]

    def run(*arguments):
        subprocess.run([*compiler, *FLAGS, *arguments], cwd=folder, check=True)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda source: run("-c", source), sources))
    run(*folder.glob("*.o"), "-o", "serve")
    return folder / "serve"


def general_results():
    a, b = stable_randn((3, 21, 450), 0), stable_randn((3, 450, 17), 1)
    sums = [kernels.total(x, squared) for x in (b, a.view(-1, 450, 1)) for squared in (False, True)]
    cancelling = torch.cat([a, a * 2.0**-60, -a], 2)[0, :6], b[0].repeat(3, 1)
    few = [kernels.product(a[:, :2], b), kernels.product(a[:, :1], a.mT), kernels.product(*cancelling)]
    return get_hash(
        [*few, kernels.product(a, b), kernels.product(b.mT, b), *sums, kernels.evaluate(functions.gelu, a[:, ::2])]
    )


def check_pinned(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        remote, model = Remote(process), small_model()
        hashes = {case: hash_calls(calls, remote) for case, calls in operation_cases().items()}
        logits = model_logits(model, remote, seeded_ids(model.config.vocab_size), cached=True)
        hashes["model logits"] = get_hash(logits)
        with use_backend(remote):
            general = general_results()
    assert general == general_results()
    assert hashes == {case: PINNED[case] for case in hashes}
    assert len(remote.kernels_used) == 8
    assert process.returncode == 0


@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-g++", "clang++ --target=aarch64-linux-gnu"])
def test_neon(tmp_path, compiler):
    require("aarch64-linux-gnu-g++", "qemu-aarch64", compiler.split()[0])
    program = build(tmp_path, *compiler.split())
    for isa in ("neon-dot", "neon", "portable"):
        check_pinned("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, isa)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it builds for x86-64 with the machine's compiler")
def test_older_x86(tmp_path):
    require("g++", "qemu-x86_64")
    program = build(tmp_path, "g++")
    check_pinned("qemu-x86_64", "-cpu", "Nehalem", program, "portable")
    check_pinned("qemu-x86_64", "-cpu", "Haswell", program, "avx2")


def test_apple_silicon(tmp_path):
    """A program links only if macOS has every function that the core calls."""
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos.14.0", "-g0", "-w"]
    program = build(tmp_path, *zig).read_bytes()
    assert program[:8] == bytes.fromhex("cffaedfe 0c000001")  # Mach-O, arm64
    python = f"-I{sysconfig.get_path('include')}"
    subprocess.run([*zig, *FLAGS, python, "-c", NATIVE / "module.cpp", "-o", "module.o"], cwd=tmp_path, check=True)
