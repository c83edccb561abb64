"""Refusals, in the form that OpenAI's clients read."""

from typing import Any

from fastapi.responses import JSONResponse

KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 413: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind, message = (
            KINDS.get(self.status, "invalid_request_error"),
            str(self)[:1000].encode(errors="replace").decode(),
        )
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, HEADERS.get(self.status))
