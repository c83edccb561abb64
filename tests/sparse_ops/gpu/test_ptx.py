"""The interpreter computes with NumPy. Only the compiler's output shows that a GPU would round in the same way."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

# Without `.rn`, the assembler is free to fuse a product and a sum.
EXACT = re.compile(r"(add|sub|mul|div|sqrt|rcp)\.rn\.f(32|64)|cvt\.(rn\.f\d\d\.[fsu]\d\d|f64\.f32|rzi\.s32\.f32)")
MOVES = re.compile(r"(ld|st|mov|selp|setp|abs|neg|max|min|shfl)\.(?!.*ftz).*")


def inexact(ptx):
    instructions = set(re.findall(r"^\s*(?:@\S+\s+)?([a-z][\w.:]*\.b?f(?:16|32|64)\b[\w.:]*)", ptx, re.MULTILINE))
    return {x for x in instructions if not (EXACT.fullmatch(x) or MOVES.fullmatch(x))}


@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 99 << 10), (90, 227 << 10)])  # an RTX 30's, an H100's
def test_no_float_instruction_is_fused_or_approximate(capability, shared_bytes):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability), str(shared_bytes)]
    *kernels, careless = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
    assert {x.split(".")[0] for x in inexact(careless["ptx"])} == {"fma", "sqrt", "div"}

    source = "".join(path.read_text() for path in (ROOT / "sparse_ops/gpu").glob("*.py"))
    assert {kernel["name"] for kernel in kernels} == set(re.findall(r"(?:launch|_flat)\(\s*(_\w+),", source))
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel["ptx"]
        assert (kernel["name"], inexact(kernel["ptx"])) == (kernel["name"], set())
        assert ("griddepcontrol.wait" in kernel["ptx"]) == (capability == 90)
        assert kernel["shared"] <= shared_bytes, kernel["name"]
    assert re.search(r"mma.*\.s32\.s8\.s8", next(x["ptx"] for x in kernels if x["name"] == "_multiply"))
