"""General models give one hash on every device present. This file needs no network."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, assert_same
from onnx_models import node_cases, run_case, tour_inputs, write_tour

from samebits.convert import from_onnx, load
from samebits.sparse_ops import Reference, stable_randn, use_backend
from samebits.sparse_ops.devices import devices_present
from samebits.sparse_ops.general.versions import general_version
from samebits.verify import get_hash
from samebits.verify.feeds import seeded_feeds
from samebits.verify.onnx_models import graph_runners, verify_onnx

TOUR_HASH = "93cda332ea3cba94b6eb9578edacf8f1065f2e4cde8492d911a11a3dca09418d"
FIRST_TOUR_HASH = "6170f6e375a3bcf527713f872774f668d3c5a7afc1396aced9b11823c7eb5fb4"
RANDN_HASH = "1975a9e11edd97e1dc2e7b7c1ed1af7d41a3bc37c69eeed8100b93b7d05a8705"

each_device = pytest.mark.parametrize("device", devices_present())


@each_device
def test_a_tour_of_the_operators(tmp_path, device):
    module = from_onnx(write_tour(tmp_path), device=device)
    feeds = dict(zip(module.input_names, tour_inputs(device), strict=True))
    assert {get_hash(x.run(feeds)[0][0]) for x in graph_runners(module, [device])} == {TOUR_HASH}
    assert_same(module(*(x[2:] for x in feeds.values())), module(**feeds)[2:])
    verdict = verify_onnx(tmp_path, devices=["cpu", device])
    assert verdict.problems == []
    assert verdict.runtime_error < 1e-4
    with general_version(1):
        assert get_hash(from_onnx(tmp_path, device=device)(**feeds)) == FIRST_TOUR_HASH


@each_device
def test_every_node_case_gives_the_native_kernels_bytes(device):
    def hashed(module, inputs):
        outputs = run_case(module, inputs)
        return get_hash([(y.isnan(), y.masked_fill(y.isnan(), 0)) for y in outputs])

    differing = []
    for case, module in node_cases():
        expected = hashed(module, inputs := case.data_sets[0][0])
        try:
            with use_backend(Reference()):
                differing += [case.name] if hashed(module.to(device), inputs) != expected else []
        except ValueError as error:
            differing.append(f"{case.name}: {error}")
        module.cpu()
    assert differing == []


@each_device
def test_stable_randn(device):
    x = stable_randn((300, 1000), 1, device)
    assert (x.device, get_hash(x)) == (torch.device(device), RANDN_HASH)


@each_device
def test_our_export(small, device):
    module = from_onnx(small.onnx, device=device)
    feeds = seeded_feeds(module, 2, 20, 0)
    logits = module(**{name: x.to(device) for name, x in feeds.items()})[0]
    assert_same(logits.cpu(), load(small.checkpoint)(feeds["input_ids"]).logits)


def test_torch_without_its_vector_kernels(tmp_path):
    """The moves and single operations are torch's, and so is the reference's matmul."""
    code = f"""if True:
        import sys
        sys.path.append({str(ROOT / "tests")!r})
        from onnx_models import tour_inputs
        from samebits.convert import from_onnx
        from samebits.sparse_ops import Reference, stable_randn, use_backend
        from samebits.verify import get_hash
        with use_backend(Reference()):
            print(get_hash(from_onnx({str(write_tour(tmp_path))!r})(*tour_inputs())))
            print(get_hash(stable_randn((300, 1000), 1)))"""
    plain = os.environ | {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
    result = subprocess.run([sys.executable, "-c", code], env=plain, capture_output=True, text=True)
    assert result.stdout.split() == [TOUR_HASH, RANDN_HASH], result.stderr
