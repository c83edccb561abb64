"""Continuous batching: each step decodes every running job, and prefills a little of the new ones."""

import time
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass

from torch import Tensor

from ..errors import BadInput
from ..paging import PAGE
from .job import Job
from .model import Model
from .pool import Pool, Track
from .speculation import MOST, Speculator
from .stepper import PREFILL_TOKENS

BATCH = 32
MEMORY = 2 * 10**9  # bytes of cache
BESIDE_DECODING = 4 * PAGE  # tokens of prefill in a step for which others are waiting


@dataclass
class Counts:
    """Since the start."""

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    guesses: int = 0
    right_guesses: int = 0
    preemptions: int = 0


class Scheduler:
    """Any thread may `submit`, but only one at a time may do anything else.

    Without `memory`, the budget is `MEMORY` bytes, or what a single job takes if that is more.
    """

    def __init__(
        self,
        model: Model,
        draft: Model | None = None,
        memory: int | None = None,
        batch: int = BATCH,
        prefix_cache: bool = True,
        prompt_lookup: bool = True,
    ) -> None:
        models = [model] if draft is None else [model, draft]
        caches = [x.new_cache() for x in models]
        self.page_bytes, self._pagings = sum(x.page_bytes for x in caches), [x.paging for x in caches]
        if (budget := (MEMORY if memory is None else memory) // self.page_bytes) < self._most_pages(PAGE):
            least = self._most_pages(PAGE) * self.page_bytes
            raise BadInput(f"the cache's memory is {memory} bytes, but one page of {PAGE} tokens takes {least}")
        if batch < 1:
            raise BadInput(f"the batch is {batch}; it must be 1 or more")
        self._pools = [Pool(x, budget, memory is not None, prefix_cache) for x in models]
        self.pool, self.batch, self.counts = self._pools[0], batch, Counts()
        fitting = bisect_right(range(1, model.context_limit + 1), budget, key=self._most_pages)
        self.context_limit = model.context_limit if memory is None else fitting
        self.speculator = Speculator(model.architecture.vocabulary, self._pools[1] if draft else None, prompt_lookup)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, Track] = {}  # the oldest first

    def _most_pages(self, length: int) -> int:
        return max(paging.most_pages(length, PREFILL_TOKENS) for paging in self._pagings)

    def _pages(self, job: Job) -> int:
        """The most that it holds after its next step. Those that it shares count too."""
        return self._most_pages(min(len(job.tokens) + MOST, job.longest))

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self.waiting)

    def submit(self, job: Job) -> None:
        if job.longest > self.context_limit:
            raise BadInput(f"{job.longest} tokens are more than the context limit of {self.context_limit}")
        self.waiting.append(job)

    def _stop(self, job: Job) -> None:
        self.pool.release(self.running.pop(job))
        self.speculator.forget(job)

    def _close(self, job: Job, error: BaseException | None = None) -> None:
        if job in self.running:
            self._stop(job)
        else:
            self.waiting.remove(job)
        job.close(error)

    def close_all(self, error: BaseException) -> None:
        """An interrupt may have left the counts of pages half changed, so they start anew."""
        jobs, self.running = list(self.running), {}
        while self.waiting:
            jobs.append(self.waiting.popleft())
        self.speculator.forget_all()
        for pool in self._pools:
            pool.clear()
        for job in dict.fromkeys(jobs):
            job.close(error)

    def _admit(self) -> None:
        """When pages run short, the youngest job waits again. Later it computes anew what the cache has dropped."""
        for job in [job for job in (*self.running, *self.waiting.copy()) if job.cancelled]:
            self._close(job)
        held = sum(map(self._pages, self.running))
        while held > self.pool.budget and len(self.running) > 1:
            self._stop(job := next(reversed(self.running)))
            self.waiting.appendleft(job)
            held -= self._pages(job)
            self.counts.preemptions += 1
        while self.waiting and len(self.running) < self.batch:
            # A page to spare for each, so that none is turned out again at once.
            if (
                self.running
                and held + self._pages(self.waiting[0]) + len(self.running) * self._most_pages(1) > self.pool.budget
            ):
                break
            self.running[self.waiting[0]] = self.pool.track(self.waiting[0].owner, self.waiting[0].prompt_length)
            held += self._pages(self.waiting.popleft())
        for pool in self._pools:
            pool.budget = max(pool.budget, held)  # only for a lone job, and only where no memory was given

    def _prefills(self, jobs: list[Job], room: int) -> dict[Job, list[int]]:
        """The shortest go first, but the oldest always gets a page. One that can share the next page waits for it."""
        for job in jobs:
            saved = self.pool.skip_ahead(self.running[job], job.tokens, job.wanted)
            job.cached = min(job.cached + saved, self.running[job].length) if not job.count else job.cached
        feeds, begun = {}, set()
        for job in sorted(jobs, key=lambda job: len(job.tokens) - self.running[job].length):
            done = self.running[job].length
            end = done + max(room, PAGE * (job is jobs[0]))
            end = len(job.tokens) if end >= len(job.tokens) else end - end % PAGE
            key = self.pool.next_key(self.running[job], job.tokens, min(job.wanted, end))
            if end > done and (key is None or key not in begun):
                feeds[job], room = job.tokens[done:end], room - (end - done)
                begun.add(key)
        return feeds

    def _deliver(self, job: Job, logits: Tensor, guesses: list[int]) -> None:
        """`logits` are those of the track's last tokens."""
        track, counts, before = self.running[job], self.counts, job.count
        first, known = track.length - len(logits), len(job.tokens)
        for place in range(max(first, job.wanted), track.length):
            if job.finish or (place >= known and job.tokens[place] != guesses[place - known]):
                break
            job.take(logits[place - first])
        self.pool.settle(track, job.tokens, job.wanted if guesses else track.length)
        counts.new_tokens += job.count - before
        counts.guesses += len(guesses)
        counts.right_guesses += max(0, job.count - before - 1)
        if not before and job.wanted >= job.prompt_length:
            counts.prompt_tokens += job.prompt_length
            counts.cached_tokens += job.cached

    def _generate(self, jobs: list[Job]) -> None:
        decoding = [job for job in jobs if job.count and self.running[job].length == job.wanted]
        others = [job for job in jobs if job not in decoding]
        start = time.perf_counter()
        guesses = {} if others else self.speculator.guess(decoding)
        feeds = {job: [job.tokens[-1], *guesses.get(job, ())] for job in decoding}
        feeds |= self._prefills(others, BESIDE_DECODING if decoding else PREFILL_TOKENS)
        rows = [max(1, self.running[job].length + len(ids) - job.wanted) for job, ids in feeds.items()]
        guessed = time.perf_counter()
        results = self.pool.step({self.running[job]: ids for job, ids in feeds.items()}, rows)
        failures = {}
        for job, logits in zip(feeds, results, strict=True):
            try:
                self._deliver(job, logits.cpu(), guesses.get(job, []))
            except BadInput as error:
                failures[job] = error
        if guesses:
            self.speculator.learn(decoding, sum(rows), time.perf_counter() - guessed, guessed - start)
        for job in feeds:
            if job in failures or (job.finish and not job.traces):
                self._close(job, failures.get(job))
            elif job.finish:
                self.pool.release(self.running[job])

    def _trace(self, job: Job, room: int) -> None:
        """The decoder's states are not kept, so a job that wants them runs once more, module by module."""
        track, states = self.running[job], list[Tensor]()
        first = track.length
        self.pool.step({track: job.tokens[first : min(first + room, len(job.tokens) - 1)]}, [1], states)
        job.trace(first, states)
        if track.length == len(job.tokens) - 1:
            self._close(job)

    def step(self) -> None:
        """If it raises, every job has been closed with that error."""
        try:
            self._admit()
            if generating := [job for job in self.running if not job.finish]:
                self._generate(generating)
            if finished := next((job for job in self.running if job.finish), None):
                self._trace(finished, BESIDE_DECODING if len(self.running) > 1 else PREFILL_TOKENS)
            self.counts.steps += 1
        except BaseException as error:
            self.close_all(error)
            raise

    def run(self, *jobs: Job) -> None:
        for job in jobs:
            self.submit(job)
        while self.is_busy:
            self.step()
