"""Compiles the kernels that real calls would launch, for a GPU that need not be present. Prints them as JSON."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from samebits.convert.synthetic import seeded_codes, seeded_grouped
from samebits.sparse_ops import formats, seeded
from samebits.sparse_ops.arithmetic import Scoring
from samebits.sparse_ops.backends.gpu import eager, launch, tiles
from samebits.sparse_ops.batch import Batch

CAPABILITY, SHARED_BYTES = map(int, sys.argv[1:])
compiled, run = {}, triton.JITFunction.run


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def only_compile(kernel, *arguments, warmup, **options):
    binary = run(kernel, *arguments, warmup=True, **options)
    compiled[binary.hash] = {
        "name": binary.name,
        "ptx": binary.asm["ptx"],
        "cubin": binary.asm["cubin"].hex(),
        "shared": binary.metadata.shared,
    }


@triton.jit
def careless(x, OVERLAP: triton.language.constexpr):
    """What the check must catch."""
    value = triton.language.load(x)
    triton.language.store(x, triton.language.sqrt(value * value + value) / value)


triton.runtime.driver.set_active(AbsentGpu())
triton.JITFunction.run = only_compile
launch.overlaps = lambda device: CAPABILITY >= 90
tiles.shared_bytes = lambda device: SHARED_BYTES
eager.INTERPRETED = True  # so that it takes tensors on the CPU

ops, x, ids = eager.Triton(), torch.ones(1, 32, 4096), torch.zeros(1, 32, dtype=torch.int64)
for sparse, bits, n, tokens in [
    (1, 16, 4096, (1, 32, 40)),
    (1, 16, 28672, (1,)),
    (0, 16, 4096, (1,)),
    (0, 8, 4096, (1, 32, 40)),
]:
    matrix = formats.quantise(seeded.uniform((16, n), 0), sparse, bits)
    for count in tokens:
        ops.linear(torch.ones(count, n), matrix, matrix.scales)
ops.embed(ids, matrix)
for bits in (4, 5, 8):
    ops.embed(ids, matrix := seeded_codes(16, 4096, bits, "codes"))
    for count in (1, 32):
        ops.linear(torch.ones(count, 4096), matrix, matrix.scales)
for kind in ("4 32 offsets blocks", "6 16 blocks", "8 128 fp8"):
    ops.embed(ids, matrix := seeded_grouped(16, 4096, kind, "codes"))
    for count in (1, 32):
        ops.linear(torch.ones(count, 4096), matrix, matrix.scales)
ops.rms_norm(x, x[0, 0], torch.ones(1))
ops.rotate(x, ops.rotary(ids, torch.ones(64), torch.ones(1)))
ops.add(x, ops.gate(x, x))
for queries in (1, 32):
    ops.attend(x[:, :queries], x, x, Batch(None, ids), 0, 128)
ops.attend(x, x, x, Batch(None, ids), 0, 128, Scoring(9, torch.ones(1), torch.ones(32)))
ops.attend(x[:, :1], x, x, Batch(None, ids), 0, 128, Scoring(9))
ops.cap(ops.scale(ops.gate(x, x, torch.ones(4)), torch.ones(1)), torch.ones(1))
ops.mix(x[:, :1], routes := ops.route(x[:, :1, :128], 8, 8).zero_())
for matrix in (
    *(formats.quantise(seeded.uniform((32, 4096), 0), sparse, 8) for sparse in (False, True)),
    seeded_codes(32, 4096, 4, "codes"),
    seeded_grouped(32, 4096, "4 32 listed", "codes"),
):
    ops.indexed(x[:, :1], routes, matrix, matrix.scales, 2)
careless[(1,)](x, False, enable_fp_fusion=True)
print(json.dumps(list(compiled.values())))
