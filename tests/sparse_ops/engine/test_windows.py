"""Sliding layers give their pages back, and no schedule shows that in the bytes."""

import copy
import random
from itertools import pairwise

import pytest
import torch
from helpers import assert_same, tiny
from triton_backend import DEVICE, Triton

from samebits.convert.synthetic import MIXTURE, seeded_model
from samebits.sparse_ops import BadInput, Native, Reference, Sampler, seeded, use_backend
from samebits.sparse_ops.batch import Batch
from samebits.sparse_ops.cache import CachedSequence
from samebits.sparse_ops.engine import speculation, stepper
from samebits.sparse_ops.engine.job import Job
from samebits.sparse_ops.engine.scheduler import Scheduler
from samebits.sparse_ops.paging import PAGE, Paging

WINDOW = 40
KINDS = ["sliding_attention", "sliding_attention", "full_attention"]
SETTINGS = {
    "sliding": tiny(model_type="mistral", sliding_window=WINDOW),
    "mixed": tiny(model_type="ministral", head_dim=12, sliding_window=WINDOW, layer_types=KINDS, num_hidden_layers=3),
}
IDS = seeded.integers((2, 700), 64, 0)


@pytest.fixture(scope="module", params=SETTINGS)
def model(request):
    return seeded_model(SETTINGS[request.param], None)


def whole(model, ids, mask=None):
    """With every key in a cache that never slides."""
    with use_backend(Reference()):
        return model.model.logits(model.lm_head, model.model(ids, batch_of(ids, mask)))


def batch_of(ids, mask):
    return Batch((torch.ones_like(ids) if mask is None else mask).cumsum(1).sub(1).clamp(min=0), mask)


@pytest.mark.parametrize(
    ("full", "sliding", "depth"), [(0, 32, 32), (13, 13, 13), (4, 22, 4), (10, 52, 10), (27, 1, 9)]
)
def test_layers_are_grouped_with_little_waste(full, sliding, depth):
    paging = Paging.of([None] * full + [8] * sliding)
    assert (paging.depth, len(set(paging.homes))) == (depth, full + sliding)


@pytest.mark.parametrize("piece", [1, 700])
def test_the_cache_stops_growing(piece):
    model, sizes = seeded_model(tiny(model_type="mistral", sliding_window=512), None), []
    for length in (2 * 512, 10 * 512):
        cache, sequence = model.new_cache().store, CachedSequence()
        model.step(cache, {sequence: [3] * (length - 100)})
        for ids in torch.ones(100, dtype=torch.int64).split(piece):
            model.step(cache, {sequence: ids.tolist()})
        sizes.append((cache.capacity, cache.pages_in_use))
    assert sizes[0] == sizes[1]
    assert sizes[0][0] < 2.25 * 512


@pytest.mark.parametrize("backend", [Native, Reference])
@pytest.mark.parametrize("hooked", [False, True])
def test_any_schedule(model, backend, hooked, monkeypatch):
    monkeypatch.setattr(stepper, "PREFILL_TOKENS", 50)
    draw, cache, texts, runner = random.Random(hooked), model.new_cache().store, {}, copy.deepcopy(model)
    if hooked:
        runner.model.norm.register_forward_hook(lambda *_: None)
    for _ in range(14):
        for sequence, ids in list(texts.items()):
            if draw.random() < 0.3 and len(texts) < 4:
                texts[cache.fork(sequence)] = ids.copy()
        texts |= {CachedSequence(): []} if len(texts) < 2 else {}
        new = {
            x: draw.choices(range(64), k=draw.choice([1, 1, 30, 330]))
            for x in draw.sample(list(texts), min(2, len(texts)))
        }
        with use_backend(backend()):
            logits = runner.step(cache, new, every=True)
        for (sequence, ids), found in zip(new.items(), logits, strict=True):
            texts[sequence] += ids
            assert_same(found, whole(model, torch.tensor([texts[sequence]]))[0, -len(ids) :])
            del texts[sequence][(kept := sequence.length - draw.randrange(min(len(ids), 50) + 1)) :]
            cache.truncate(sequence, kept)
            if kept > 600:
                cache.truncate(sequence, 0)
                del texts[sequence]
    for sequence in texts:
        cache.truncate(sequence, 0)
    assert cache.pages_in_use == 0


def test_padding_is_not_counted(model):
    mask = torch.ones_like(IDS)
    mask[0, :300] = mask[0, 400:410] = mask[1, 100:450] = mask[1, 600:690] = 0
    cache, ends = model.new_cache(), [0, 380, 381, 500, 501, 502, 689, 690, 691, 700]
    parts = [model(IDS[:, a:b], mask[:, :b], past_key_values=cache).logits for a, b in pairwise(ends)]
    assert_same(torch.cat(parts, 1), whole(model, IDS, mask))
    assert_same(torch.cat(parts, 1)[1, mask[1] == 1], whole(model, IDS[1:, mask[1] == 1])[0])


def test_what_was_dropped_is_never_missed_in_silence(model):
    cache, mask = model.new_cache(), torch.ones_like(IDS)
    model(IDS[:, :600], past_key_values=cache)
    assert cache.layers[0].keys.shape[2] == WINDOW
    with pytest.raises(BadInput, match="sliding layers have dropped"):
        cache.crop(100)
    mask[1, 200:600] = 0
    with pytest.raises(BadInput, match="cache has dropped"):
        model(IDS[:, 600:], mask, past_key_values=cache)
    with pytest.raises(BadInput, match="sees only 40 tokens"):
        seeded_model(tiny(num_hidden_layers=len(cache.layers)), None)(IDS[:, 600:], past_key_values=cache)
    cache.crop(400)
    assert_same(model(IDS[:, 400:], past_key_values=copy.deepcopy(cache)).logits, whole(model, IDS)[:, 400:])


def test_an_interrupted_step_leaves_the_cache_sound(model):
    class Interrupted(Native):
        calls = 0

        def run(self, *arguments):
            if self.calls == 4:
                raise KeyboardInterrupt
            self.calls += 1
            super().run(*arguments)

    model(IDS[:, :70], past_key_values=(cache := model.new_cache()))
    with pytest.raises(KeyboardInterrupt), use_backend(Interrupted()):
        model(IDS[:, 70:].flip(1), past_key_values=cache)
    states = model(IDS[:, 70:], past_key_values=cache, output_hidden_states=True)
    assert_same(states.logits, whole(model, IDS)[:, 70:])


@pytest.mark.parametrize("way", ["beams", "lookup", "assistant"])
def test_generate(model, way):
    options = {"max_new_tokens": 130, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    helper = seeded_model(SETTINGS["sliding"], 0.5)
    helper.generation_config.update(num_assistant_tokens=90, assistant_confidence_threshold=0.0)
    ways = {
        "beams": {"num_beams": 3},
        "lookup": {"prompt_lookup_num_tokens": 70},
        "assistant": {"assistant_model": helper},
    }
    plain = ways[way] if way == "beams" else {}
    expected = model.generate(IDS[:1, :30], **options, **plain, use_cache=False)
    assert torch.equal(model.generate(IDS[:1, :30], **options, **ways[way]), expected)


def test_any_number_of_guesses_can_be_taken_back(model):
    ids, options = (
        torch.cat([IDS[:1, :500], IDS[:1, :3]], 1),
        {"max_new_tokens": 400, "do_sample": False, "pad_token_id": 0},
    )
    assert torch.equal(model.generate(ids, **options, prompt_lookup_num_tokens=390), model.generate(ids, **options))


def test_triton_past_the_window(monkeypatch):
    monkeypatch.setattr(stepper, "PREFILL_TOKENS", 60)
    model, ids = (
        seeded_model(MIXTURE | {"hidden_size": 48, "num_attention_heads": 2, "num_local_experts": 3}, None),
        IDS[:1, :152],
    )
    there, mask = copy.deepcopy(model).to(DEVICE), torch.ones_like(ids)
    mask[0, 135:140] = 0
    there(ids[:, :80].to(DEVICE), past_key_values=(cache := there.new_cache()))
    with use_backend(Triton()):
        parts = [
            there(x.to(DEVICE), mask.to(DEVICE), past_key_values=cache).logits for x in ids[:, 80:].split([71, 1], 1)
        ]
    assert cache.sequences[0].dropped
    assert_same(torch.cat(parts, 1).cpu(), whole(model, ids, mask)[:, 80:])


class Watched(Job):
    def __init__(self, *args):
        super().__init__(*args)
        self.rows = []

    def saw(self, logits, place):
        self.rows.append(logits.clone())


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize("drafts", [False, True])
def test_a_crowd(model, monkeypatch, tight, drafts):
    monkeypatch.setattr(speculation.Costs, "now", lambda *_: (1.0, 0.02, 0.0))
    pair, draw = (
        (model.for_engine(), seeded_model(SETTINGS["mixed"], 0.5).for_engine() if drafts else None),
        random.Random(tight),
    )
    scheduler = Scheduler(*pair)
    scheduler = Scheduler(*pair, (scheduler._most_pages(800) + 9) * scheduler.page_bytes) if tight else scheduler
    prompts = [
        IDS[draw.randrange(2), : draw.choice([1, 64, 200, 650])].tolist() + [draw.randrange(3)] * draw.randrange(40)
        for _ in range(14)
    ]
    scheduler.run(
        *(jobs := [Watched(x, draw.choice([1, 100]), Sampler(temperature=draw.choice([0, 1]))) for x in prompts])
    )
    for job in jobs:
        assert_same(torch.stack(job.rows), model.logits(torch.tensor([job.tokens]))[0, -job.count - 1 : -1])
    assert scheduler.counts.cached_tokens > 0
    for pool in scheduler._pools:
        assert pool.cache.pages_in_use == len(pool._prefixes)
        assert not tight or pool.cache.capacity == pool.budget * PAGE


def test_a_long_answer_takes_no_more_pages_and_can_be_gone_on_from():
    scheduler, used = Scheduler(seeded_model(SETTINGS["sliding"], None).for_engine()), []
    scheduler.submit(job := Job(IDS[0, :70].tolist(), 900, Sampler(temperature=1)))
    while scheduler.is_busy:
        scheduler.step()
        used.append(scheduler.pool.cache.pages_in_use)
    assert max(used[len(used) // 2 :]) <= max(used[: len(used) // 2]) <= 8
    later = [Job([*tokens, 5], 1, Sampler()) for tokens in (job.tokens, job.tokens[:70], job.tokens[:500])]
    scheduler.run(*later)
    assert [x.cached for x in later] == [960, 64, 96]
