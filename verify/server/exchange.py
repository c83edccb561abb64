"""One HTTP request's answers, on their way from the engine's thread to the client."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

from ...convert.text.answers import Answer, Piece, Reply
from ...sparse_ops import BadInput
from ..engine import Engine
from .bodies import Body
from .choices import Choice, Json
from .errors import Refusal
from .metrics import Metrics


def _usage(replies: list[Reply], n: int) -> Json:
    """A prompt counts once, however many choices it has."""
    prompt, new = sum(x.prompt_tokens for x in replies[::n]), sum(len(x.tokens) for x in replies)
    cached = sum(min(x.cached_tokens for x in replies[first : first + n]) for first in range(0, len(replies), n))
    counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"  # in ASCII, so that no client finds a line's end inside it


class Exchange:
    def __init__(self, engine: Engine, metrics: Metrics, body: Body, choices: list[Choice], labels: Json) -> None:
        self.engine, self.metrics, self.body, self.choices = engine, metrics, body, choices
        self._labels = {"id": f"{choices[0].ID}-{secrets.token_hex(12)}", "created": int(time.time())} | labels
        self._events: asyncio.Queue[tuple[int, Piece | None] | None] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._answers: list[Answer] = []
        self._replies: dict[int, Reply] = {}

    def _notify(self, index: int, piece: Piece | None) -> None:
        """On the engine's thread."""
        if piece is None or (self.body.stream and (piece.text or piece.reasoning or piece.logprob)):
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._events.put_nowait, (index, piece))

    def start(self, wake: Callable[[], None]) -> None:
        for choice in self.choices:
            self._answers.append(self.engine.submit(choice.prepared, partial(self._notify, choice.index)))
        wake()

    def end(self) -> None:
        """The response is over, or its client has left."""
        for answer in self._answers:
            self.metrics.cancelled.inc(not (answer.cancelled or answer.finish or answer.error))
            answer.cancelled = True
        self._events.put_nowait(None)

    async def _arrivals(self) -> AsyncIterator[tuple[Choice, Piece | Reply]]:
        while len(self._replies) < len(self.choices):
            if (event := await self._events.get()) is None or self._answers[event[0]].cancelled:
                raise Refusal(499, "the client has left")
            index, piece = event
            if piece is None:
                if (error := self._answers[index].error) is not None:
                    raise (
                        Refusal(400, str(error))
                        if isinstance(error, BadInput)
                        else Refusal(500, "the engine has stopped")
                    )
                reply = self._replies[index] = await asyncio.to_thread(self.engine.reply, self._answers[index])
                self.metrics.first_token.observe(reply.first_token_seconds)
                self.metrics.duration.observe(reply.seconds)
            yield self.choices[index], piece or reply

    def _response(self, kind: str, choices: list[Json], receipts: list[Reply]) -> Json:
        """A lone choice's receipt stands beside it, and each of several holds its own."""
        response = self._labels | {"object": kind, "choices": choices}
        for choice, reply in zip(choices, receipts if self.body.receipt else [], strict=False):
            (response if len(self.choices) == 1 else choice)["receipt"] = reply.receipt
        return response

    def _all_replies(self) -> list[Reply]:
        return [self._replies[choice.index] for choice in self.choices]

    async def whole(self) -> Json:
        async for _ in self._arrivals():
            pass
        replies = self._all_replies()
        choices = await asyncio.to_thread(
            lambda: [x.whole(reply) for x, reply in zip(self.choices, replies, strict=True)]
        )
        return self._response(self.choices[0].WHOLE, choices, replies) | {"usage": _usage(replies, self.body.n)}

    async def events(self) -> AsyncIterator[str]:
        kind, counts = self.choices[0].CHUNK, self.body.stream_options and self.body.stream_options.include_usage

        def chunk(choice: Json, *receipts: Reply) -> str:
            return _event(self._response(kind, [choice], list(receipts)) | ({"usage": None} if counts else {}))

        for choice in self.choices:
            for opening in choice.opening():
                yield chunk(opening)
        try:
            async for choice, arrived in self._arrivals():
                if isinstance(arrived, Piece):
                    yield chunk(choice.chunk(arrived))
                else:
                    *calls, last = choice.closing(arrived)
                    yield "".join(map(chunk, calls)) + chunk(last, arrived)
        except Refusal as refusal:
            yield _event(refusal.body())
            return
        if counts:
            yield _event(self._response(kind, [], []) | {"usage": _usage(self._all_replies(), self.body.n)})
        yield "data: [DONE]\n\n"
