"""Text in and text out, for any number of requests at once. Each gets the bytes that it would get alone."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from ..convert.checkpoint.layout import context_limit, limit_text
from ..convert.checkpoint.opening import find_checkpoint, open_model
from ..convert.hub import load_tokenizer, read_tokenizer
from ..convert.text.answers import Answer, Piece, Reply
from ..convert.text.requests import Language, Prepared, Request
from ..sparse_ops import BadInput
from ..sparse_ops.arithmetic import MAX_KEYS
from ..sparse_ops.devices import find_device
from ..sparse_ops.engine.leading import Leader
from ..sparse_ops.engine.model import Model
from ..sparse_ops.engine.scheduler import BATCH, Scheduler
from ..sparse_ops.errors import LostRank
from ..sparse_ops.parallel.ranks import Orders, Ranks, join_ranks


def _open_draft(name: str | Path, tokenizer: Any, device: torch.device) -> Model:
    folder = find_checkpoint(name)
    model, own = open_model(folder, device, Ranks()).model, read_tokenizer(folder)
    ours, theirs = tokenizer.get_vocab(), {} if own is None else own.get_vocab()
    if (
        sum(ours.get(text) != token for text, token in theirs.items()) > len(theirs) // 100
    ):  # a few added ones may differ
        raise BadInput(f"{name} has another tokenizer than the model, so it cannot be its draft")
    return model


class Engine:
    """Threads may share it. Whichever of them is waiting for an answer steps all the requests.

    `memory` is the cache's budget, in bytes. `context` is the most tokens of a request; by default, one may pass the
    length that the model was trained for only if it gives its `max_new_tokens`.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        draft: str | Path | None = None,
        *,
        device: torch.device | str = "cpu",
        memory: int | None = None,
        context: int | None = None,
        batch: int = BATCH,
        prefix_cache: bool = True,
        prompt_lookup: bool = True,
        tensor_parallel: bool = False,
    ) -> None:
        self.ranks, place = join_ranks() if tensor_parallel else Ranks(), find_device(device)
        folder = self.ranks.together(lambda: find_checkpoint(checkpoint))
        self._opened = open_model(folder, place, self.ranks)
        model = self._opened.model
        if self.ranks.size > 1:
            _ = self.model_hash  # while the others still listen
            model = Leader(model.decoder, model.head, model.architecture, orders=Orders(self.ranks))
        self._leader = model if isinstance(model, Leader) else None
        self._stepping = threading.Lock()

        def start() -> None:
            tokenizer = load_tokenizer(folder)
            self.language = Language(tokenizer, model.architecture.vocabulary, self._opened.end_tokens)
            helper = None if draft is None else _open_draft(draft, tokenizer, place)
            self.scheduler = Scheduler(model, helper, memory, batch, prefix_cache, prompt_lookup)
            most = self.scheduler.context_limit
            if context is not None and not 1 <= context <= most:
                cause = "the model allows" if most == model.context_limit else "the cache's memory holds"
                raise BadInput(f"the context is {context}; it must be from 1 to the {most} tokens that {cause}")
            self.context_limit = context or most + 1  # the last new token never goes into the cache
            self.context = context or min(most, model.architecture.max_positions)

        self.ranks.from_first(start)

    @property
    def model_hash(self) -> str:
        return self._opened.model_hash

    def follow(self) -> None:
        """With `tensor_parallel`, each rank but 0 calls this and nothing else. It returns when rank 0 closes."""
        if self._leader is None or not self.ranks.rank:
            raise BadInput("only the other ranks of a split model follow")
        self._leader.follow()

    def close(self) -> None:
        """Lets the other ranks go."""
        if self._leader is not None and not self.ranks.rank:
            self._leader.dismiss()
            self._leader = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, _: Any) -> None:
        if error is None or (isinstance(error, BadInput | OSError) and not isinstance(error, LostRank)):
            self.close()  # after any other, the ranks may be in the middle of a step

    def prepare(self, request: Request) -> Prepared:
        if not isinstance(request, Request):
            raise BadInput(f"a request must be a Request, not a {type(request).__name__}")
        context, config = self.context if request.max_new_tokens is None else self.context_limit, self._opened.config
        is_the_models = context_limit(config) <= context < MAX_KEYS
        return self.language.prepare(request, context, limit_text(config) if is_the_models else None)

    def submit(self, prepared: Prepared, notify: Callable[[Piece | None], Any]) -> Answer:
        """For a caller that steps `scheduler` itself."""
        self.scheduler.submit(answer := Answer(self.language, prepared, notify))
        return answer

    def reply(self, answer: Answer) -> Reply:
        """Of one that has been closed."""
        if answer.error is not None:
            raise answer.error
        if not answer.traces:
            return answer.reply()
        from .receipts.generations import GenerationReceipt  # which imports much that only receipts need

        return replace(answer.reply(), receipt=GenerationReceipt.of(answer, self.model_hash).as_json())

    def _pieces(self, events: deque[Piece | None]) -> Iterator[Piece]:
        while True:
            while not events:
                if self._stepping.acquire(timeout=0.01):  # another thread may be doing this one's work
                    try:
                        if not events:
                            self.scheduler.step()
                    finally:
                        self._stepping.release()
            if (piece := events.popleft()) is None:
                return
            yield piece

    def _stream(self, prepared: Prepared) -> Generator[str | Reply, None, None]:
        answer = self.submit(prepared, (events := deque[Piece | None]()).append)
        try:
            yield from (piece.text for piece in self._pieces(events) if piece.text)
            yield self.reply(answer)
        finally:
            answer.cancelled = True

    def stream(self, request: Request | Prepared) -> Generator[str | Reply, None, None]:
        """Pieces of text, and then the `Reply`. To close or drop it is to cancel the request."""
        return self._stream(request if isinstance(request, Prepared) else self.prepare(request))

    def generate_all(self, requests: Iterable[Request | Prepared]) -> Iterator[Reply]:
        """In their order, though they run together. Only a few batches' worth are taken ahead."""
        begun: deque[tuple[Answer, deque[Piece | None]]] = deque()

        def oldest() -> Reply:
            deque(self._pieces(begun[0][1]), maxlen=0)
            return self.reply(begun.popleft()[0])

        try:
            for request in requests:
                prepared = request if isinstance(request, Prepared) else self.prepare(request)
                begun.append((self.submit(prepared, (events := deque[Piece | None]()).append), events))
                if len(begun) >= 8 * self.scheduler.batch:
                    yield oldest()
            while begun:
                yield oldest()
        finally:
            for answer, _ in begun:
                answer.cancelled = True

    def generate(self, request: Request | Prepared) -> Reply:
        return next(self.generate_all([request]))
