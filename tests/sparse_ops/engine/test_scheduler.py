"""Whatever the scheduler does, a job sees the logits of one plain prefill."""

import random

import pytest
import torch
from helpers import assert_same

from samebits.convert import load
from samebits.sparse_ops import BadInput, Sampler
from samebits.sparse_ops.cache import PAGE
from samebits.sparse_ops.engine import speculation
from samebits.sparse_ops.engine.job import Job
from samebits.sparse_ops.engine.scheduler import Scheduler


class Watched(Job):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.rows, self.closed = [], []

    def saw(self, logits, place):
        self.rows.append(logits.clone())

    def close(self, error):
        self.closed.append(error)


@pytest.fixture(scope="module")
def models(talker):
    return load(talker.model), load(talker.draft)


@pytest.fixture
def free_guesses(monkeypatch):
    monkeypatch.setattr(speculation.Costs, "now", lambda *_: (1.0, 0.02, 0.0))


def mixed_jobs(chance, count):
    starts = [[chance.randrange(288) for _ in range(length)] for length in (1, 32, 64, 150)]
    for _ in range(count):
        prompt = chance.choice(starts) + [chance.randrange(9) for _ in range(chance.choice([0, 1, 31, 40]))]
        sampler = Sampler(temperature=chance.choice([0, 0, 0.05, 1]), seed=chance.randrange(3))
        job = Watched(prompt, chance.choice([0, 1, 2, 33, 130, 130]), sampler, [7], chance.choice("ab"))
        job.wanted, job.traces = chance.choice([0, *[job.wanted] * 4]), job.limit > 0 and chance.random() < 0.2
        yield job


@pytest.mark.parametrize("pages", [None, 10])
@pytest.mark.parametrize("draft", [None, 0, 1])
@pytest.mark.parametrize("shares", [False, True])
def test_a_crowd(models, free_guesses, pages, draft, shares):
    chance, model = random.Random(f"{pages} {draft} {shares}"), models[0]
    pair = model.for_engine(), None if draft is None else models[draft].for_engine()
    scheduler = Scheduler(*pair, pages and pages * Scheduler(*pair).page_bytes, batch=6, prefix_cache=shares)
    jobs = list(mixed_jobs(chance, 40))
    to_come = jobs.copy()
    while to_come or scheduler.is_busy:
        if to_come and chance.random() < 0.5:
            scheduler.submit(to_come.pop())
        if chance.random() < 0.02:
            chance.choice(jobs).cancelled = True
        scheduler.step()
        assert len(scheduler.running) <= 6
    for job in jobs:
        assert job.closed == [None]
        assert job.cancelled or job.count == job.limit or job.tokens[-1] == 7
        assert 7 not in job.tokens[job.prompt_length : -1]
        if job.rows:
            end = min(job.wanted, len(job.tokens) - 1)
            assert_same(torch.stack(job.rows), model.logits(torch.tensor([job.tokens]))[0, end - len(job.rows) : end])
    counts = scheduler.counts
    assert 0 < counts.right_guesses < counts.guesses
    assert (counts.cached_tokens > 0, counts.preemptions > 0) == (shares, pages is not None)
    for pool in scheduler._pools:
        assert pool.cache.pages_in_use == len(pool._prefixes)
        assert pages is None or pool.cache.capacity == pages * PAGE
    assert not scheduler.speculator._notes


def test_prefixes_are_shared_only_by_one_owner_and_the_oldest_go_first(models):
    model = models[0].for_engine()
    scheduler = Scheduler(model, memory=7 * model.new_cache().page_bytes)

    def cached(*tokens, owner=""):
        scheduler.run(job := Job([x for token in tokens for x in [token] * PAGE] + [1], 1, Sampler(), owner=owner))
        return job.cached // PAGE

    assert [cached(5, 6), cached(5, 6), cached(5, 7), cached(6, 6), cached(5, owner="other")] == [0, 2, 1, 0, 0]
    assert [cached(8), cached(5, 7), cached(6, 6)] == [0, 2, 2]
    assert cached(5, 6) == 1


def test_choices_of_one_prompt_prefill_it_once(models):
    jobs = [Job(list(range(200)), 2, Sampler(temperature=1, seed=seed)) for seed in range(4)]
    Scheduler(models[0].for_engine()).run(*jobs)
    assert [job.cached for job in jobs] == [0, 192, 192, 192]


def test_a_long_prompt_holds_up_neither_decoding_nor_a_short_one(models):
    scheduler = Scheduler(models[0].for_engine())
    long, short = Job([3] * 900, 1, Sampler()), Job([4], 3, Sampler())
    scheduler.submit(long)
    scheduler.submit(short)
    for _ in range(3):
        scheduler.step()
    assert (long.count, short.count) == (0, 3)


@pytest.mark.parametrize(("draft", "pays"), [(0, True), (1, False)])
def test_the_guesses_adapt(models, monkeypatch, draft, pays):
    monkeypatch.setattr(speculation.Costs, "now", lambda *_: (1.0, 0.1, 0.03))
    scheduler = Scheduler(models[0].for_engine(), models[draft].for_engine(), prompt_lookup=False)
    scheduler.run(Job([5], 300, Sampler(temperature=0 if pays else 2, frequency_penalty=1)))
    assert scheduler.counts.steps < 100 if pays else scheduler.counts.guesses < 15


def test_one_failure_stays_its_own_and_a_fault_closes_all(models, monkeypatch):
    scheduler = Scheduler(models[0].for_engine())
    bad, good = Watched([1], 5, Sampler(logit_bias={999: 1})), Watched([1], 5, Sampler())
    scheduler.run(bad, good)
    assert (type(bad.closed[0]), good.closed, good.count) == (BadInput, [None], 5)
    monkeypatch.setattr(Watched, "saw", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scheduler.run(*(jobs := [Watched([1], 5, Sampler()) for _ in range(40)]))
    assert {type(error) for job in jobs for error in job.closed} == {ZeroDivisionError}
    assert (scheduler.is_busy, scheduler.pool.cache.pages_in_use) == (False, 0)


def test_without_a_stated_memory_one_job_may_pass_the_budget(models, monkeypatch):
    monkeypatch.setattr("samebits.sparse_ops.engine.scheduler.MEMORY", 2 * models[0].new_cache().store.page_bytes)
    Scheduler(models[0].for_engine()).run(*(jobs := [Watched([x] * 90, 60, Sampler()) for x in (3, 4)]))
    for job in jobs:
        assert_same(torch.stack(job.rows), models[0].logits(torch.tensor([job.tokens]))[0, 89:-1])
