"""GPUs, compilers and ranks that cannot give the right bytes. The GPUs are stand-ins."""

import json
import multiprocessing
import os
from types import SimpleNamespace

import pytest
import torch
import triton
from torch import distributed
from triton_backend import DEVICE

from samebits.sparse_ops import BadInput, devices
from samebits.sparse_ops.backends.table import default_backend
from samebits.sparse_ops.parallel.ranks import join_ranks

GPU = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    def build(capability=(9, 0), release="3.9.0", ptxas="13.4", count=1):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(triton, "__version__", release)
        tools = SimpleNamespace(ptxas_blackwell=SimpleNamespace(version=ptxas, path="ptxas"))
        monkeypatch.setattr(triton.knobs, "nvidia", tools)

    return build


@pytest.mark.parametrize(
    ("capability", "release", "ptxas", "message"),
    [
        ((10, 0), "3.6.0", "12.9", "10.0, Triton 3.6.0 fuses .* install Triton 3.7"),
        ((12, 1), "3.6.0+git9844da95", "12.9", "12.1, Triton 3.6.0"),
        ((12, 0), "3.9.0", "12.9", "ptxas 12.9 .* unset TRITON_PTXAS_BLACKWELL_PATH"),
    ],
)
def test_a_compiler_that_fuses_is_refused_and_not_left_out(machine, capability, release, ptxas, message):
    machine(capability, release, ptxas)
    with pytest.raises(BadInput, match=message):
        default_backend.__wrapped__(GPU)
    with pytest.raises(BadInput, match=message):
        devices.has_kernels("cuda:0")


def test_selftest_does_not_pass_without_those_kernels(machine, cli):
    machine((12, 0), "3.6.0", "12.9")
    result = cli("selftest")
    assert result.status == 2
    assert "Triton 3.6.0 fuses" in result.err


@pytest.mark.parametrize(
    ("capability", "release", "ptxas", "usable"),
    [
        ((9, 0), "3.6.0", "12.9", True),
        ((10, 0), "3.7.0", "13.1", True),
        ((12, 0), "3.10.0", "14.0", True),
        ((7, 5), "3.9.0", "13.4", False),
    ],
)
def test_other_pairs_are_not_refused(machine, capability, release, ptxas, usable):
    machine(capability, release, ptxas)
    assert devices.has_kernels("cuda:0") == usable


def test_more_ranks_than_gpus(machine, monkeypatch):
    machine(count=2)
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert devices.find_device("cuda") == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(BadInput, match="each rank needs a GPU of its own"):
        devices.find_device("cuda")


MIXED = "cpu:gloo,cuda:nccl"
LAYOUTS = [(MIXED, "ABA"), (MIXED, "ABC"), ("cuda:nccl", "ABB"), ("cuda:nccl", "ABC"), ("cpu:gloo,cuda:gloo", "AAA")]


def one_rank(rank, folder):
    """In a process of its own, which knows its GPU as cuda:0."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    torch.cuda.set_device = lambda device: None
    distributed.all_reduce = distributed.all_gather = lambda *tensors: None
    x, found = SimpleNamespace(device=GPU, shape=(), new_empty=torch.empty), []
    for backends, gpus in LAYOUTS:
        distributed.get_backend_config = lambda backends=backends: backends
        torch.cuda.get_device_properties = lambda device, gpus=gpus: SimpleNamespace(uuid=gpus[rank])
        for method, argument in (("take", GPU), ("add_up", x), ("collect", x)):
            try:
                getattr(join_ranks(), method)(argument)
                found.append(None)
            except BadInput as error:
                found.append(str(error).partition(", but")[0])
    (folder / str(rank)).write_text(json.dumps(found))


@pytest.mark.skipif(DEVICE == "cuda", reason="CUDA does not survive a fork; test_models.py starts real ranks")
def test_two_nccl_ranks_cannot_share_a_gpu(tmp_path):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=one_rank, args=(rank, tmp_path), daemon=True) for rank in range(3)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    refusals = ["ranks 0 and 2 are on the same GPU (A)", None, "ranks 1 and 2 are on the same GPU (B)", None, None]
    for rank in range(3):
        assert json.loads((tmp_path / str(rank)).read_text()) == [x for x in refusals for _ in range(3)]
