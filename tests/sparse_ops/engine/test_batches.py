"""Sequences of any lengths share a step, and join, leave, fork and roll back, with the bytes that each has alone."""

import copy
import random
from functools import partial

import pytest
import torch
from helpers import assert_same, tiny
from triton_backend import DEVICE, Triton

from samebits.convert.synthetic import seeded_model
from samebits.sparse_ops import BadInput, seeded, use_backend
from samebits.sparse_ops.backends.table import BACKENDS
from samebits.sparse_ops.cache import PAGE, CachedSequence
from samebits.sparse_ops.engine import stepper


@pytest.fixture(scope="module")
def model():
    return seeded_model(tiny(), 0.5)


def some_ids(count, seed):
    return seeded.integers((count,), 64, seed).tolist()


def alone(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


def play(model, runner, backend, seed, steps, longest):
    draw, cache, texts = random.Random(seed), runner.new_cache().store, {}
    for step in range(steps):
        for sequence, ids in list(texts.items()):
            match draw.choice(["stay", "stay", "roll back", "fork", "leave"]):
                case "roll back":
                    cache.truncate(sequence, length := draw.randrange(len(ids) + 1))
                    del ids[length:]
                case "fork" if len(texts) < 5:
                    texts[cache.fork(sequence)] = ids.copy()
                case "leave":
                    cache.truncate(sequence, 0)
                    del texts[sequence]
        texts[CachedSequence()] = []
        chosen = draw.sample(list(texts), min(len(texts), 4))
        new = {x: some_ids(draw.choice([1, 1, 2, longest]), f"{step}/{i}") for i, x in enumerate(chosen)}
        with use_backend(backend):
            logits = runner.step(cache, new, every=step % 2 == 0)
        for (sequence, ids), found in zip(new.items(), logits, strict=True):
            texts[sequence] += ids
            assert sequence.length == len(texts[sequence])
            assert_same(found.cpu(), alone(model, texts[sequence])[-len(ids) if step % 2 == 0 else -1 :])


@pytest.mark.parametrize("entry", [x for x in BACKENDS if x.runs_on("cpu")], ids=lambda x: x.name)
@pytest.mark.parametrize("hooked", [False, True])
def test_any_schedule(model, entry, hooked, monkeypatch):
    monkeypatch.setattr(stepper, "PREFILL_TOKENS", 50)  # so that steps are cut inside sequences
    if hooked:
        (runner := copy.deepcopy(model)).model.norm.register_forward_hook(lambda *_: None)
    play(model, runner if hooked else model, entry.make(), entry.name, steps=16, longest=PAGE + 9)


def test_a_schedule_on_triton():
    model = seeded_model(tiny(num_hidden_layers=1), 0.5)
    play(model, copy.deepcopy(model).to(DEVICE), Triton(), 1, steps=4, longest=PAGE + 1)


def test_pages_are_shared_and_used_again(model):
    cache, first = model.new_cache().store, CachedSequence()
    model.step(cache, {first: some_ids(3 * PAGE + 5, 0)})
    second = cache.fork(first)
    model.step(cache, {first: [1], second: [2]})
    assert len({*first.pages[0], *second.pages[0]}) == 5
    capacity = cache.capacity
    for turn in range(5):
        for sequence in (first, second):
            cache.truncate(sequence, 0)
        model.step(cache, {first: some_ids(2 * PAGE, turn), second: some_ids(3 * PAGE, turn)})
    assert cache.capacity == capacity


def test_a_refused_step_changes_no_sequence(model):
    cache, first, second = model.new_cache().store, CachedSequence(), CachedSequence()
    model.step(cache, {first: [1, 2]})
    for tokens, message in [({first: [3] * 40, second: [64]}, "token id 64"), ({first: []}, "at least one token")]:
        with pytest.raises(BadInput, match=message):
            model.step(cache, tokens)
    with pytest.raises(BadInput, match="another cache"):
        model.step(model.new_cache().store, {first: [3]})
    assert (first.length, second.length) == (2, 0)
    assert_same(model.step(cache, {first: [3]})[0], alone(model, [1, 2, 3])[-1:])


def test_each_sequence_must_fit_the_window():
    model, first = seeded_model(tiny(family="mistral", context_limit=6), 0.5), CachedSequence()
    model.step(cache := model.new_cache().store, {first: [1] * 6, CachedSequence(): [2] * 6})
    with pytest.raises(BadInput, match="7 tokens are more"):
        model.step(cache, {first: [1]})


def test_misuse_is_refused_and_leaves_the_cache_sound(model):
    (cache, other), (ours, theirs) = (model.new_cache().store for _ in "ab"), (CachedSequence() for _ in "ab")
    model.step(cache, {ours: [1, 2, 3, 9]})
    model.step(other, {theirs: [7]})
    narrow = seeded_model(tiny(head_dim=10), 0.5).new_cache().store
    calls = [partial(cache.truncate, theirs, 0), partial(cache.fork, theirs)]
    calls += [partial(cache.truncate, ours, length) for length in (-1, 5, 2.5, torch.tensor([1, 2]))]
    calls += [partial(model.step, cache, {ours: ids}) for ids in (4, [[4]], [None], "ab", [2**70], [True])]
    calls += [partial(model.step, x, {CachedSequence(): [1]}) for x in (narrow, model.new_cache())]
    for call in calls:
        with pytest.raises(BadInput):
            call()
    cache.truncate(ours, torch.tensor(3))
    logits = model.step(cache, {ours: [4], copy.copy(ours): [9], CachedSequence(): [9] * 3})
    assert_same(logits[0], alone(model, [1, 2, 3, 4])[-1:])


@pytest.mark.parametrize("entry", [x for x in BACKENDS if x.runs_on("cpu")], ids=lambda x: x.name)
def test_a_cache_outlives_inference_mode(model, entry):
    with torch.inference_mode():
        cache = model(torch.tensor([[1, 2, 3], [4, 5, 6]])).past_key_values
    cache.reorder_cache(torch.tensor([0, 0]))
    with use_backend(entry.make()):
        logits = model(torch.tensor([[5], [6]]), past_key_values=cache).logits
    assert_same(logits[1], alone(model, [1, 2, 3, 6])[-1:])
