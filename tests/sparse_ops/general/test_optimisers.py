import copy
import io

import pytest
import torch
from helpers import assert_same, relative_error
from torch import nn

from samebits.sparse_ops import LAMB, AdamW, BadInput, clip_grad_norm_, cross_entropy, seeded, stable_randn

START, OPTIONS = stable_randn((7, 300), "start"), {"lr": 0.01, "weight_decay": 0.1}


def descend(optimizer, steps):
    (x,) = optimizer.param_groups[0]["params"]
    for step in steps:
        x.grad = (stable_randn(x.shape, step) * 1e-3).to(x.dtype)
        optimizer.step()
    return x.detach()


def test_adamw_is_torchs():
    ours = descend(AdamW([nn.Parameter(START.clone())], **OPTIONS), range(12))
    true = descend(torch.optim.AdamW([nn.Parameter(START.double())], **OPTIONS), range(12))
    assert relative_error(ours - START, true - START) < 1e-5


def test_lamb_is_adamws_direction_at_the_tensors_own_size():
    lamb, adam = (kind([nn.Parameter(START.clone())], **OPTIONS) for kind in (LAMB, AdamW))
    for step in range(4):
        before = lamb.param_groups[0]["params"][0].detach().clone()
        adam.param_groups[0]["params"][0].data.copy_(before)
        ours, direction = descend(lamb, [step]) - before, descend(adam, [step]) - before
        assert relative_error(ours, direction / direction.norm() * before.norm() * 0.01) < 1e-4
    assert descend(LAMB([nn.Parameter(torch.zeros(3))]), [0]).all()


@pytest.mark.parametrize("kind", [AdamW, LAMB])
def test_the_state_goes_through_torch_save(kind):
    first = kind([nn.Parameter(START.clone())])
    second = kind([nn.Parameter(descend(first, range(3)).clone())])
    torch.save(first.state_dict(), stream := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    assert_same(descend(second, [3, 4]), descend(first, [3, 4]))


@pytest.mark.parametrize("limit", [0.5, 1000.0])
def test_clipping_is_torchs(limit):
    ours = [nn.Parameter(row.clone()) for row in START]
    theirs = copy.deepcopy(ours)
    for x in (*ours[1:], *theirs[1:]):
        x.grad = x.detach().clone()
    assert clip_grad_norm_(ours, limit) == pytest.approx(float(nn.utils.clip_grad_norm_(theirs, limit)))
    assert relative_error(ours[1].grad, theirs[1].grad) < 1e-6


@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_is_torchs(soft):
    logits = stable_randn((2, 5, 700), 0) * 4
    target = stable_randn((2, 5, 700), 1).softmax(-1) if soft else seeded.integers((2, 5), 700, 1)
    target[0, 1] = target[0, 1] if soft else -100
    ours, true = logits.clone().requires_grad_(), logits.double().requires_grad_()
    loss = cross_entropy(ours, target)
    expected = nn.functional.cross_entropy(true.flatten(0, 1), (target.double() if soft else target).flatten(0, 1))
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=2e-7)
    assert relative_error(ours.grad, true.grad) < 2e-7


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cross_entropy(START, torch.full((7,), 300)), "target 300 is not one of 300 classes"),
        (lambda: cross_entropy(START, torch.full((7,), -100)), "no target"),
        (lambda: cross_entropy(START, torch.zeros(300).long()), "last axis"),
        (lambda: AdamW([nn.Parameter(START)], lr=-1), "lr"),
        (lambda: descend(AdamW([nn.Parameter(START.half())]), [0]), "float16"),
        (lambda: clip_grad_norm_([], 0), "above 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(BadInput, match=message):
        call()
