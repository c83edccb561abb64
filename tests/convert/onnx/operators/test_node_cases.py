"""ONNX's own node tests. A case is either refused at load, or must pass; the number that run is pinned."""

import re

import onnx
import torch
from onnx_models import as_tensor, node_cases, run_case
from packaging.version import Version

from samebits.convert.onnx.operators import OPERATORS
from samebits.sparse_ops import BadInput

EXECUTED = {"1.23": 1315, "1.24": 1501}  # other releases have other cases
# These spell an operator out as nodes, but expect more than those nodes' own types can hold.
TOLERANCES = {
    "logsoftmax_small_log_probability_float16_.*expanded": {"atol": 2**-11},  # log(1 + 9e-5) in float16
    "logsoftmax_small_log_probability_float32_.*expanded": {"atol": 2**-24},
    "attention_4d_causal_fp16_expanded": {"rtol": 2**-9},
}
# Before 1.24 these expected the corners not to be aligned.
OUTDATED = "resize_downsample_scales_.*_align_corners" if Version(onnx.__version__) < Version("1.24") else "^$"


def check(case, module):
    looser = next((x for pattern, x in TOLERANCES.items() if re.search(pattern, case.name)), {})
    for inputs, outputs in case.data_sets:
        for ours, expected in zip(run_case(module, inputs), map(as_tensor, outputs), strict=True):
            rtol = max(case.rtol, 2**-6) if expected.dtype == torch.bfloat16 else case.rtol  # as ONNX's runner does
            torch.testing.assert_close(ours, expected, equal_nan=True, **{"rtol": rtol, "atol": case.atol} | looser)


def test_every_case_that_loads_passes():
    failures, covered = [], set()
    for case, module in node_cases():
        covered.update(node.op_type for node in module.nodes.values())
        try:
            check(case, module)
        except (AssertionError, BadInput) as error:
            failures += [] if re.search(OUTDATED, case.name) else [f"{case.name}: {error}"]
    print(f"{(executed := len(node_cases()))} node cases were executed")
    assert failures == []
    assert executed == EXECUTED.get(onnx.__version__.rpartition(".")[0], max(executed, 1300))
    # Their cases take or give sequences, which a model may not. test_importing.py runs them.
    assert [name for name in OPERATORS.keys() - covered if "Sequence" not in name and onnx.defs.has(name)] == []
