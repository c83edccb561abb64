"""The interpreter computes with NumPy. Only the compiler's output shows that a GPU would round in the same way."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
from helpers import ROOT

from samebits.sparse_ops.devices import compiler_problem

# Without `.rn`, the assembler is free to fuse a product and a sum.
EXACT = re.compile(r"(add|sub|mul|div|sqrt|rcp)\.rn\.f(32|32x2|64)|cvt\.(rn\.f\d\d\.[fsu]\d\d|f64\.f32|rzi\.s32\.f32)")
MOVES = re.compile(r"(ld|st|mov|selp|setp|abs|neg|max|min|shfl|redux\.sync\.max)\.(?!.*ftz).*")
FLOAT_INSTRUCTION = re.compile(r"^\s*(?:@\S+\s+)?([a-z][\w.:]*\.b?f(?:16|32|64)(?:x2)?\b[\w.:]*)", re.MULTILINE)
ITERATED = re.compile(r"(div|sqrt|rcp)[._]rn[._]")  # rounded correctly, by steps that are FMAs

SHARED_BYTES = {80: 99 << 10, 90: 227 << 10, 120: 99 << 10}  # an RTX 30's, an H100's and an RTX 50's
if torch.cuda.is_available():
    gpu = torch.cuda.get_device_properties(0)
    SHARED_BYTES.setdefault(10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)


def inexact(ptx):
    return {x for x in FLOAT_INSTRUCTION.findall(ptx) if not (EXACT.fullmatch(x) or MOVES.fullmatch(x))}


def fused(kernel, folder):
    """The lines of PTX that became FMAs in the machine code, apart from divisions and roots."""
    (cubin := folder / "kernel.cubin").write_bytes(bytes.fromhex(kernel["cubin"]))
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--print-line-info-ptx", cubin]
    ptx, origin, origins = kernel["ptx"].split("\n"), "no line", set()
    for line in subprocess.check_output(command, text=True).splitlines():
        if place := re.search(r'//## File ".nv_debug_ptx_txt", line (\d+)', line):
            origin = ptx[int(place[1]) - 1].strip()
        elif line.startswith("$__internal"):  # a subroutine of the assembler's, named for the instruction it serves
            origin = line
        elif re.search(r"\b[FD]FMA", line):
            origins.add(origin)
    assert origins or not ITERATED.search(kernel["ptx"]), "the disassembly was not understood"
    return {x for x in origins if not ITERATED.search(x)}


@pytest.fixture(scope="module", params=SHARED_BYTES, ids="sm_{}".format)
def compiled(request):
    capability, script = request.param, Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, str(capability), str(SHARED_BYTES[capability])]
    *kernels, careless = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    return SimpleNamespace(capability=capability, kernels=kernels, careless=careless)


def test_no_float_instruction_is_fused_or_approximate(compiled):
    capability, kernels = compiled.capability, compiled.kernels
    assert {x.split(".")[0] for x in inexact(compiled.careless["ptx"])} == {"fma", "sqrt", "div"}

    source = "".join(path.read_text() for path in (ROOT / "sparse_ops/backends/gpu").glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"(?:launch|_flat)\(\s*(_\w+),", source))
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel["ptx"]
        assert (kernel["name"], inexact(kernel["ptx"])) == (kernel["name"], set())
        assert ("griddepcontrol.wait" in kernel["ptx"]) == (capability >= 90)
        assert kernel["shared"] <= SHARED_BYTES[capability], kernel["name"]
    assert re.search(r"mma.*(\.s32\.s8\.s8|kind::i8)", next(x["ptx"] for x in kernels if x["name"] == "_multiply"))


def test_the_assembler_fuses_nothing(compiled, tmp_path, request):
    assert [x.split(".")[0] for x in fused(compiled.careless, tmp_path)] == ["fma"]
    if problem := compiler_problem(divmod(compiled.capability, 10)):  # it is refused, and must deserve that
        request.applymarker(pytest.mark.xfail(reason=problem, raises=AssertionError, strict=True))
    with_sums = [x for x in compiled.kernels if re.search(r"\b(add|sub)\.rn\.f", x["ptx"])]
    if compiled.capability < 100:  # no fusion is known there, so one variant of each will do
        with_sums = list({x["name"]: x for x in with_sums}.values())
    assert {"_gate", "_multiply", "_rotary"} <= {x["name"] for x in with_sums}
    assert {kernel["name"] for kernel in with_sums if fused(kernel, tmp_path)} == set()
