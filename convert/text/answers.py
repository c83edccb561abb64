"""A request's job: it follows the grammar, spells the tokens, and finds stop strings and tool calls."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ...sparse_ops.engine.job import Job
from ...sparse_ops.engine.sampling import likeliest, log_probabilities
from ..digest import start_digest, tensor_bytes, tensor_digest
from .channels import Channels
from .requests import Language, Prepared
from .spelling import Speller, first_mark, safe_length
from .tools import read_calls


@dataclass(frozen=True)
class LogProb:
    """By the model's own logits, before the sampler or a schema has a say."""

    token: int
    logprob: float
    likeliest: list[tuple[int, float]]


@dataclass(frozen=True)
class Piece:
    """What one token adds. Its text is empty while it might be the start of a stop string or a tool call."""

    text: str
    logprob: LogProb | None = None
    reasoning: str = ""


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]  # the new ones
    finish_reason: str  # stop, length or tool_calls
    tool_calls: list[dict[str, Any]]
    logprobs: list[LogProb]
    prompt_logprobs: list[LogProb]  # from its second token on
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float
    seconds: float
    receipt: dict[str, Any] | None = None
    reasoning: str = ""  # of a model that writes it in a channel of its own

    @property
    def tokens_per_second(self) -> float | None:
        """After the first."""
        return (len(self.tokens) - 1) / (self.seconds - self.first_token_seconds) if len(self.tokens) > 1 else None


@dataclass
class Evidence:
    """For a receipt."""

    logits: list[str] = field(default_factory=list)
    states: list[Any] = field(default_factory=list)  # running digests of the embedding's, blocks' and norm's outputs


class Answer(Job):
    """`notify` gets each `Piece`, and at last None. Unless it was cancelled, there is then an `error` or a reply."""

    def __init__(
        self, language: Language, prepared: Prepared, notify: Callable[[Piece | None], Any] = lambda _: None
    ) -> None:
        request, self.style = prepared.request, prepared.style
        super().__init__(prepared.ids, prepared.limit, request.sampler, language.ends, request.owner)
        self.language, self.prepared, self.notify = language, prepared, notify
        self.wanted, self.traces = 0 if request.prompt_logprobs else self.wanted, request.receipt
        self.evidence = Evidence()
        self.error: BaseException | None = None
        self._matcher = None if prepared.is_lazy or prepared.matcher is None else prepared.matcher.copy()
        marks = (*self.style.opening, *self.style.closing) if self.style else ()
        silent = {token for token, text in language.special.items() if text not in marks}
        self._speller = Speller(language.tokenizer, silent, prepared.ids if request.messages is None else ())
        self._channels = Channels(language.tokenizer, language.special) if prepared.in_channels else None
        self._said, self._reasoning = list[str](), list[str]()
        self._held, self._calls = "", list[dict[str, Any]]()
        self._is_calling = self._was_cut = False  # the held text is calls; a stop string has ended it
        self._logprobs: list[LogProb] = []
        self._start = self._first = self._last = time.perf_counter()

    def allowed(self) -> np.ndarray | None:
        return None if self._matcher is None else self._matcher.allowed()

    def _triggers(self) -> list[str]:
        """Where a grammar holds from the start, a call can begin only there."""
        if self.style is None:
            return []
        is_at_start = not self._said and self.style.trigger.startswith(self._held[: len(self.style.trigger)])
        return [self.style.trigger] if self.prepared.is_lazy or is_at_start else []

    def _begins_call(self) -> bool:
        """The held text starts with the trigger, and may go on in a way that no call does."""
        if self._matcher is None and self.prepared.matcher is not None:
            tokens = self.language.grammars.tokens.tokenize_str(self._held, parse_special=True)
            if (matcher := self.prepared.matcher.copy()).try_all(tokens):
                self._matcher = matcher
        return self._matcher is not None

    def _release(self, text: str) -> str:
        """The text that is now sure to be a part of the answer."""
        self._held, said = self._held + text, ""
        marks = self.prepared.request.stops + (triggers := self._triggers())
        while not self._is_calling and (found := first_mark(self._held, marks)):
            place, mark = found
            said, self._held = said + self._held[:place], self._held[place:]
            if mark not in triggers:
                self.finish, self._held, self._was_cut = "stop", "", True
            elif self._begins_call():
                self._is_calling = True
            else:
                said, self._held = said + self._held[0], self._held[1:]
        if not self._is_calling:
            length = safe_length(self._held, marks)
            said, self._held = said + self._held[:length], self._held[length:]
        return said

    def _end(self) -> str:
        """The last of the text. A call that was cut short stays text."""
        said = self._release(self._speller.rest())
        if self._is_calling and self.style and self._matcher and (self._matcher.is_whole or self.finish):
            names = [x["name"] for x in self.prepared.request.callable()[0]]
            self._calls = read_calls(self._held, self.style, names, self.tokens)
        return said if self._calls else said + self._held

    def _logprob(self, logits: Tensor, token: int) -> LogProb | None:
        if (count := self.prepared.request.logprobs) is None:
            return None
        values = log_probabilities(logits)
        found = LogProb(token, float(values[token]), [(x, float(values[x])) for x in likeliest(values, count)])
        self._logprobs.append(found)
        return found

    def saw(self, logits: Tensor, place: int) -> None:
        logprob = self._logprob(logits, token := self.tokens[place])
        if place < self.prompt_length:
            self.notify(Piece("", logprob))
            return
        if self.traces:
            self.evidence.logits.append(tensor_digest(logits))
        said, thought = "", None if self._channels is None else self._channels.add(token)
        if thought is None and (self._matcher is None or token not in self.ends):
            if self._matcher is not None:
                self._matcher.add(token)
            said = self._release(self._speller.add(token))
        if self._matcher is not None and self._matcher.has_ended:
            self.finish = "stop"
        if self.finish or self.count == self.limit:
            said += "" if self._was_cut else self._end()
            thought = (thought or "") + self._channels.rest() if self._channels else None
        self._reasoning += [thought] if thought else []
        self._said += [said] * bool(said)
        self._last = time.perf_counter()
        self._first = self._last if self.count == 1 else self._first
        self.notify(Piece(said, logprob, thought or ""))

    def trace(self, first: int, states: list[Tensor]) -> None:
        if not first:
            self.evidence.states = [start_digest(x.dtype, (1, len(self.tokens) - 1, x.shape[-1])) for x in states]
        for digest, state in zip(self.evidence.states, states, strict=True):
            digest.update(tensor_bytes(state))

    def close(self, error: BaseException | None) -> None:
        self.error = error
        self.notify(None)

    def reply(self) -> Reply:
        in_prompt = (self.prompt_length - 1) * self.prepared.request.prompt_logprobs
        return Reply(
            text="".join(self._said),
            tokens=self.tokens[self.prompt_length :],
            finish_reason="tool_calls" if self._calls else str(self.finish),
            tool_calls=self._calls,
            logprobs=self._logprobs[in_prompt:],
            prompt_logprobs=self._logprobs[:in_prompt],
            prompt_tokens=self.prompt_length,
            cached_tokens=self.cached,
            first_token_seconds=self._first - self._start,
            seconds=self._last - self._start,
            reasoning="".join(self._reasoning),
        )
