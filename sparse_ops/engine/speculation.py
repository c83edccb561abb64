"""Guesses at each job's next tokens, from its own text or from a draft model, for as long as they pay.

A guess is only fed to the model beside the last real token. The job takes the logits after it if its sampler picks
that very token, so guesses change the time and nothing else. That is why clocks and floats may decide here.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .job import Job
from .pool import Pool, Track
from .stepper import PREFILL_TOKENS

MOST = 11  # guesses for one job in one step
MATCHES = (12, 8, 5, 3, 2)  # lengths of the text's end that are looked for earlier in it
GRADES = 5  # of the draft's confidence
CATCH_UP = PREFILL_TOKENS  # tokens in one step of the draft
TRIALS = 0.015  # the share of the time that goes on trying a draft that has not paid
WEIGHTS = 6  # to read a model's weights is taken to cost as much as to multiply so many tokens
CAUTION = 1.25  # so that a guess that would only break even, as in a full batch, is not made
MEMORY = 40  # steps, over which averages are taken


@dataclass
class Odds:
    """That a kind of guess is right, given that those before it were."""

    chance: float
    seen: int = 4  # what the first estimate is worth

    def note(self, right: bool) -> None:
        self.seen = min(self.seen + 1, MEMORY)
        self.chance += (right - self.chance) / self.seen


class Guess(NamedTuple):
    token: int
    odds: Odds


class Costs:
    """In seconds, from the recent steps that only decoded."""

    def __init__(self) -> None:
        self._steps = -1  # the first one records the model's program
        self._means = [0.0] * 6
        self._drafts: deque[float] = deque([0.0], maxlen=5)

    def note_step(self, fed: int, seconds: float, made: int, drafting: float) -> None:
        self._steps += 1
        if self._steps:
            share = 1 / min(self._steps, MEMORY)
            values = fed, seconds, fed * fed, fed * seconds, made, seconds + drafting
            self._means = [mean + (x - mean) * share for mean, x in zip(self._means, values, strict=True)]

    def note_draft(self, fed: int, seconds: float) -> None:
        self._drafts.append(seconds / (fed + WEIGHTS))

    def now(self, jobs: int) -> tuple[float, float, float]:
        """What a right guess saves, what one more token adds to a step, and to a step of the draft."""
        fed, seconds, squares, products, made, total = self._means
        # A line through the steps' times, or `WEIGHTS` where all were alike.
        slope = (products - fed * seconds + 0.2 * seconds / (fed + WEIGHTS)) / (squares - fed * fed + 0.2)
        slope = max(slope, seconds / (fed + 30))
        # The averages lag behind a batch that has just grown, in which each token is cheaper.
        plain = (seconds + slope * max(0, jobs - fed)) / jobs
        return min(total / (made or 1), plain), CAUTION * slope, statistics.median_low(self._drafts)


@dataclass
class _Notes:
    track: Track | None
    text: str = ""  # a character for each token, since strings are quick to search
    start: int = 0  # the job's length when the guesses were made
    looked_up: list[Guess] = field(default_factory=list)
    drafted: list[Guess] = field(default_factory=list)


def _worthwhile(guesses: list[Guess], gain: float, price: float) -> list[int]:
    tokens = []
    for token, odds in guesses:
        if (gain := gain * odds.chance) <= price:
            break
        tokens.append(token)
    return tokens


class Speculator:
    def __init__(self, vocabulary: int, draft: Pool | None, looks_up: bool) -> None:
        self.vocabulary, self.draft, self.looks_up = vocabulary, draft, looks_up
        self.costs = Costs()
        self._notes: dict[Job, _Notes] = {}
        # Each is kept apart for greedy and for sampled jobs.
        self._by_match = defaultdict[bool, list[Odds]](lambda: [Odds(n / (n + 8)) for n in range(MATCHES[0] + 1)])
        self._by_grade = defaultdict[bool, list[Odds]](lambda: [Odds((n + 1) / (GRADES + 0.5)) for n in range(GRADES)])
        self._any_draft = defaultdict[bool, Odds](lambda: Odds(0.7))
        self._credit = 0.0  # seconds that trials may take

    @staticmethod
    def _room(job: Job) -> int:
        return min(MOST, job.longest - len(job.tokens))

    def _look_up(self, job: Job, notes: _Notes) -> list[Guess]:
        notes.text += "".join(map(chr, job.tokens[len(notes.text) :]))
        odds = self._by_match[job.sampler.temperature == 0]
        for length in MATCHES:
            if (found := notes.text.rfind(notes.text[-length:], 0, -1)) >= 0:
                following = (job.tokens[found + length : found + length + MOST] * MOST)[: self._room(job)]
                return [Guess(token, odds[min(length + i, MATCHES[0])]) for i, token in enumerate(following)]
        return []

    def _draft_guess(self, job: Job, logits: Tensor, earlier: list[Guess]) -> Guess:
        if len(logits) != self.vocabulary:  # one of the two is padded
            logits = torch.nn.functional.pad(logits, (0, self.vocabulary - len(logits)), value=-np.inf)
        tokens = job.tokens + [guess.token for guess in earlier]
        values = job.sampler.adjusted(logits, job.count + len(earlier), tokens)
        token = int(values.argmax())
        with np.errstate(all="ignore"):
            total = np.exp(values[values > values[token] - 6] - values[token]).sum()
        grade = int(GRADES / total - 1e-3) if total >= 1 else 0
        return Guess(token, self._by_grade[job.sampler.temperature == 0][grade])

    def _draft_step(self, draft: Pool, jobs: list[Job]) -> list[Job]:
        """One more guess for each job. It returns those that got one, and leaves out those still catching up."""
        feeds, ready, last, room = {}, [], draft.model.architecture.vocabulary - 1, CATCH_UP
        for job in jobs:
            notes = self._notes[job]
            assert notes.track is not None
            draft.skip_ahead(notes.track, job.tokens, len(job.tokens) - 1)
            ids = [notes.drafted[-1].token] if notes.drafted else job.tokens[notes.track.length :]
            feeds[notes.track] = fed = [min(token, last) for token in ids[: max(2, room)]]
            ready.append(len(fed) == len(ids))
            room -= len(fed)
        start = time.perf_counter()
        for job, logits, is_ready in zip(jobs, draft.step(feeds, [1] * len(jobs)), ready, strict=True):
            if is_ready:
                self._notes[job].drafted.append(self._draft_guess(job, logits[0], self._notes[job].drafted))
        if CATCH_UP - room <= len(jobs) * (MOST + 1):
            self.costs.note_draft(CATCH_UP - room, time.perf_counter() - start)
        return [job for job, is_ready in zip(jobs, ready, strict=True) if is_ready]

    def _draft(self, draft: Pool, jobs: list[Job], gain: float, price: float, fare: float) -> None:
        def profit(job: Job) -> float:
            guesses, chance = self._notes[job].drafted, self._any_draft[job.sampler.temperature == 0].chance
            for guess in guesses:
                chance *= guess.odds.chance
            return chance * gain - price if len(guesses) < self._room(job) else 0

        going, first = jobs, True
        while sum(map(profit, going := [job for job in going if profit(job) > 0])) > fare * (len(going) + WEIGHTS):
            going, first = self._draft_step(draft, going), False
        if first and jobs and self._credit > 0:
            start = time.perf_counter()
            self._draft_step(draft, jobs[:1])
            self._credit -= time.perf_counter() - start

    def guess(self, jobs: Sequence[Job]) -> dict[Job, list[int]]:
        gain, price, fare = self.costs.now(len(jobs))
        for_draft = []
        for job in jobs:
            if (notes := self._notes.get(job)) is None:
                notes = self._notes[job] = _Notes(
                    self.draft.track(job.owner, job.prompt_length) if self.draft else None
                )
            notes.start, notes.drafted = len(job.tokens), []
            notes.looked_up = self._look_up(job, notes) if self.looks_up else []
            if self.draft and self._room(job) and len(job.tokens) + MOST <= self.draft.model.context_limit:
                repeat = notes.looked_up[0].odds.chance if notes.looked_up else 0
                for_draft += [job] * (repeat < self._any_draft[job.sampler.temperature == 0].chance)
        if self.draft and gain > 0:
            self._draft(self.draft, for_draft, gain, price, fare)
        found = ((job, self._notes[job]) for job in jobs)
        return {job: _worthwhile(x.drafted, gain, price) or _worthwhile(x.looked_up, gain, price) for job, x in found}

    def learn(self, jobs: Sequence[Job], fed: int, seconds: float, drafting: float) -> None:
        """After the step. A guess that was not worth feeding still shows its odds, if the real token is known."""
        made = 0
        for job in jobs:
            notes = self._notes[job]
            real = job.tokens[notes.start :]
            made += len(real)
            for guesses in (notes.looked_up, notes.drafted):
                right = 0
                for guess, token in zip(guesses, real, strict=False):
                    guess.odds.note(guess.token == token)
                    if guesses is notes.drafted:
                        self._any_draft[job.sampler.temperature == 0].note(guess.token == token)
                    if guess.token != token:
                        break
                    right += 1
            if self.draft and notes.track:
                self.draft.settle(notes.track, job.tokens, min(notes.start + right, len(job.tokens) - 1))
        self.costs.note_step(fed, seconds, made, drafting)
        self._credit = min(self._credit + TRIALS * seconds, seconds)

    def forget(self, job: Job) -> None:
        if (notes := self._notes.pop(job, None)) and self.draft and notes.track:
            self.draft.release(notes.track)

    def forget_all(self) -> None:
        self._notes.clear()
