import copy
import random
import subprocess
import sys

import pytest
import torch
from helpers import LOOPBACK
from torch import nn

from samebits.convert import load, patch_model
from samebits.sparse_ops import seeded
from samebits.verify import VerificationError, Verify, get_hash

X = seeded.uniform((6, 4), 0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 3))

    def forward(self, x, scale=1.0):
        return {"y": [self.body(x.mul_(2)) * scale, None], "draw": random.random()}


def nudge(layer, by=1e-3):
    with torch.no_grad():
        layer.bias[1] += by


@pytest.mark.parametrize("eval_mode", [True, False])
@pytest.mark.parametrize("inputs", [(X,), ((X, 2.0),), ({"x": X, "scale": 2.0},), ([X], {"scale": 2.0})])
def test_it_passes_and_leaves_no_trace(inputs, eval_mode):
    net = Net()
    net.body[1].eval() if eval_mode else None

    def state():
        modules = [(m.training, len(m._forward_hooks)) for m in net.modules()]
        return get_hash([net, X, torch.get_rng_state(), modules, [p.grad for p in net.parameters()]]), random.getstate()

    before = state()
    with Verify(net, *inputs, eval_mode=eval_mode, backward=True, device="cpu"):
        assert state() == before
        net.body[0] = copy.deepcopy(net.body[0])
    assert state() == before


def test_it_names_the_first_module_and_keeps_the_new_weights():
    net = Net()
    with pytest.raises(VerificationError, match=r"body\.0: element \[0, 1\].*ULPs") as caught, Verify(net, X):
        nudge(net.body[3])
        nudge(net.body[0])
        changed = get_hash(net)
    assert caught.value.module == "body.0"
    assert get_hash(net) == changed


def test_tolerances_and_the_decorator():
    net = Net()
    Verify(net, X, atol=2e-3)(nudge)(net.body[3])
    Verify(None, enable=False)(nudge)(net.body[3])
    with pytest.raises(VerificationError, match=r"body\.3"):
        Verify(net, X, rtol=1e-7, atol=5e-4)(nudge)(net.body[3])


def test_the_bodys_exception_comes_through():
    net = Net()
    with pytest.raises(KeyError, match="mine"), Verify(net, X):
        nudge(net.body[0])
        raise KeyError("mine")


def test_a_change_only_in_the_gradients():
    def cut(net):
        net.body[0].register_forward_hook(lambda _, inputs, y: y.detach())

    one, other = Net(), Net()
    Verify(one, X)(cut)(one)
    with pytest.raises(VerificationError, match=r"gradient of .* was a tensor and is None"):
        Verify(other, X, backward=True)(cut)(other)


def test_it_cannot_pass_on_nothing():
    with pytest.raises(VerificationError, match="NaN"), Verify(Net(), X * torch.nan):
        pass
    with pytest.raises(VerificationError, match="nothing to compare"), Verify(nn.Identity(), (None,)):
        pass


def test_on_transformers_models(files):
    from transformers import LlamaForCausalLM

    stock, ids = LlamaForCausalLM.from_pretrained(files.base), torch.tensor([[1, 2, 3]])
    with Verify(stock, ids, atol=5e-3):
        patch_model(stock, files.factors)
    model = load(files.checkpoint)
    with pytest.raises(VerificationError, match=r"layers\.1\.mlp\.up_proj"), Verify(model, {"input_ids": ids}):
        model.model.layers[1].mlp.up_proj = copy.deepcopy(model.model.layers[0].mlp.up_proj)


RANKS = """
import sys, torch
from torch import distributed, nn
from samebits.verify import Verify

rank = int(sys.argv[1])
distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
for fault in ("none", "weights", "body"):
    net, seen = nn.Sequential(nn.Linear(2, 2)), []
    net.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].tolist()))
    try:
        with Verify(net, torch.full((2,), 7.0 + rank)):
            if rank == 1 and fault == "weights":
                net[0].bias.data += 1
            if rank == 1 and fault == "body":
                raise KeyError
        print(seen)
    except Exception as error:
        print(type(error).__name__)
distributed.destroy_process_group()
"""


def test_all_ranks_fail_together(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    commands = [[sys.executable, "-c", RANKS, rank, tmp_path / "store"] for rank in "01"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    first, second = (rank.communicate(timeout=180)[0].splitlines()[-3:] for rank in ranks)
    assert first == ["[[7.0, 7.0], [7.0, 7.0]]", "VerificationError", "VerificationError"]
    assert second == [*first[:2], "KeyError"]
