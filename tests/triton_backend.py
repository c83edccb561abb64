"""The Triton kernels behind CPU tensors: on the GPU if there is one, else in Triton's interpreter."""

import os
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")
HAS_TRITON = sys.platform == "linux"  # it has no build for macOS

if HAS_TRITON:
    # Triton reads the variable as it is imported. Left set, it would slow every `selftest`.
    with mock.patch.dict(os.environ, TRITON_INTERPRET=str(int(DEVICE == "cpu"))):
        import triton

        triton.knobs.runtime.interpret = DEVICE == "cpu"
        from samebits.sparse_ops.backends.gpu.eager import Triton
else:
    Triton = partial(pytest.skip, "Triton needs Linux")

from samebits.verify.selftest import moved  # noqa: E402  it imports Triton


class TritonOperations:
    def __getattr__(self, operation):
        def run(*arguments):
            with np.errstate(all="ignore"):
                return getattr(Triton(), operation)(*(moved(x, DEVICE) for x in arguments)).cpu()

        return run
