"""The routes, and the limits on what they take in."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...sparse_ops import BadInput
from ..engine import Engine
from .bodies import Body, ChatBody, CompletionBody
from .choices import ChatChoice, Choice, CompletionChoice, Json
from .errors import Refusal
from .exchange import Exchange
from .guard import Guard
from .metrics import Metrics

BODY_BYTES, BODY_SECONDS = 2 * 2**20, 30
ROUTES = "this server has GET /v1/models, POST /v1/chat/completions and POST /v1/completions"


async def _read(request: Request) -> bytes:
    too_large = Refusal(413, f"the body is larger than the limit of {BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > BODY_BYTES:
        raise too_large
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "the Content-Type must be application/json")
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} seconds") from None
    return bytes(data)


class Service:
    """An ASGI application. Another thread steps the engine, and `has_work` wakes it."""

    def __init__(self, engine: Engine, names: list[str], guard: Guard, queue: int) -> None:
        self.engine, self.names, self.guard = engine, names, guard
        self.metrics, self.has_work = Metrics(engine.scheduler), threading.Event()
        self._room = self._places = engine.scheduler.batch + queue
        self._card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "samebits"}
        self._card |= {"model_hash": engine.model_hash, "context": engine.context}
        self._labels = {"model": names[0], "system_fingerprint": f"fp_{engine.model_hash[:16]}"}
        self._app = self._routes()

    def _routes(self) -> ASGIApp:
        app = FastAPI(openapi_url=None, redirect_slashes=False)

        @app.get("/health")
        async def health() -> Json:
            return {"status": "ok"}

        @app.get("/metrics")
        async def metrics() -> Response:
            return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

        @app.get("/v1/models")
        async def models() -> Json:
            return {"object": "list", "data": [self._card]}

        @app.get("/v1/models/{name:path}")
        async def model(name: str) -> Json:
            self._check_name(name)
            return self._card

        @app.post("/v1/chat/completions")
        async def chat(request: Request) -> Response:
            return await self._answer(request, ChatBody, ChatChoice)

        @app.post("/v1/completions")
        async def complete(request: Request) -> Response:
            return await self._answer(request, CompletionBody, CompletionChoice)

        def refusing(kind: type[Exception], refusal: Callable[[Any], Refusal]) -> None:
            async def handle(_: Request, error: Exception) -> Response:
                return refusal(error).response()

            app.add_exception_handler(kind, handle)

        refusing(Refusal, lambda error: error)
        refusing(BadInput, lambda error: Refusal(400, str(error)))
        refusing(HTTPException, lambda error: Refusal(error.status_code, f"{error.detail}; {ROUTES}"))
        refusing(Exception, lambda _: Refusal(500, "a fault in samebits; the server's log has it"))
        return app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            caller = self.guard.admit(scope["path"], Headers(scope=scope))
        except Refusal as refusal:
            await refusal.response()(scope, receive, counting)
            return
        with ExitStack() as held:  # until the response has been sent, or has failed
            await self._app({**scope, "caller": caller, "held": held}, receive, counting)

    def _check_name(self, name: str) -> None:
        if name not in self.names:
            raise Refusal(404, f"the model here is '{self.names[0]}', not '{name}'", "model", "model_not_found")

    @contextmanager
    def _queued(self, count: int) -> Iterator[None]:
        if count > self._room:
            raise Refusal(429, f"the queue is full: this server holds up to {self._places} choices at a time")
        self._room -= count
        try:
            yield
        finally:
            self._room += count

    def _prepare(self, data: bytes, caller: str, kind: type[Body], form: type[Choice]) -> tuple[Body, list[Choice]]:
        """Choice i of a prompt is what a request with the seed plus i gets."""
        body, choices = kind.parse(data), list[Choice]()
        self._check_name(body.model)
        for request in body.requests(caller):
            prepared = self.engine.language.prepare(request, self.engine.context)
            for offset in range(body.n):
                sampler = replace(request.sampler, seed=request.sampler.seed + offset)
                own = replace(prepared, request=replace(request, sampler=sampler)) if offset else prepared
                choices.append(form(self.engine.language, own, len(choices), body.echoes))
        if len(choices) > self._places:
            raise Refusal(400, f"this server holds up to {self._places} choices at a time", "n")
        return body, choices

    async def _answer(self, request: Request, kind: type[Body], form: type[Choice]) -> Response:
        held: ExitStack = request.scope["held"]
        held.enter_context(self._queued(1))
        data = await _read(request)
        body, choices = await asyncio.to_thread(self._prepare, data, request.scope["caller"], kind, form)
        held.enter_context(self._queued(len(choices) - 1))
        exchange = Exchange(self.engine, self.metrics, body, choices, self._labels)

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            exchange.end()

        held.callback(exchange.end)
        held.callback(asyncio.create_task(watch()).cancel)
        exchange.start(self.has_work.set)
        if body.stream:
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(exchange.events(), media_type="text/event-stream", headers=headers)
        return JSONResponse(await exchange.whole())
