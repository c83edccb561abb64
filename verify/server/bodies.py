"""The bodies of OpenAI's two requests. Each field is used, and any other is refused."""

import json
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from ...convert.text.requests import Request
from ...sparse_ops import Sampler
from .errors import Refusal

MOST_CHOICES = 16  # `n`, times the prompts
SEED_BITS = 48  # of a drawn one, so that it survives a reader whose numbers are doubles
TokenId = Annotated[str, StringConstraints(pattern=r"^(0|[1-9][0-9]{0,8})$")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: x for key, x in given.items() if x is not None} if isinstance(given, dict) else given


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(_Strict):
    name: str = ""  # this and the next label the schema, as a receipt then shows
    description: str = ""
    content: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # a schema is enforced either way


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def wanted(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise Refusal(400, "json_schema goes with the type json_schema, and only with it", "response_format")
        if self.json_schema is None:
            return {"type": "object"} if self.type == "json_object" else None
        labels = {"title": self.json_schema.name, "description": self.json_schema.description}
        return {key: x for key, x in labels.items() if x} | self.json_schema.content


class Body(_Strict):
    model: str
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[TokenId, float] = {}
    seed: int | None = None
    stop: str | list[str] = []
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions | None = None
    receipt: bool = False
    user: str = ""  # this and the next two keep a caller's own users' cached prefixes apart
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            problem = "this parameter is not supported" if first["type"] == "extra_forbidden" else first["msg"]
            place = [str(part) for part in first["loc"]]
            raise Refusal(400, f"{'.'.join(place) or 'the body'}: {problem}", next(iter(place), None)) from None
        if body.stream_options is not None and not body.stream:
            raise Refusal(400, "stream_options goes with stream", "stream_options")
        return body

    @property
    def echoes(self) -> bool:
        return False

    def _request(self, caller: str, **own: Any) -> Request:
        drawn = secrets.randbits(SEED_BITS) if self.temperature else 0
        names = (
            "temperature",
            "min_p",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
        )
        sampler = Sampler(
            seed=drawn if self.seed is None else self.seed,
            top_p=self.top_p or 1.0,
            top_k=max(self.top_k, 0) if self.top_p else 1,  # other servers spell "all" as -1
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            **{name: getattr(self, name) for name in names},
        )
        owner = json.dumps([caller, self.user, self.safety_identifier, self.prompt_cache_key])
        schema = self.response_format.wanted()
        return Request(sampler=sampler, stop=self.stop, schema=schema, receipt=self.receipt, owner=owner, **own)

    def requests(self, caller: str) -> list[Request]:
        """One for each prompt."""
        raise NotImplementedError


class ChatBody(Body):
    messages: list[Any]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Any] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    date: str | None = None
    # Only at the values that ask for nothing more.
    store: Literal[False] = False
    modalities: list[Literal["text"]] = ["text"]
    service_tier: Literal["auto", "default"] = "auto"

    def requests(self, caller: str) -> list[Request]:
        if len(limits := {self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Refusal(400, "max_tokens and max_completion_tokens differ; give one", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs goes with logprobs", "top_logprobs")
        request = self._request(
            caller,
            messages=self.messages,
            max_new_tokens=next(iter(limits), None),
            logprobs=self.top_logprobs if self.logprobs else None,
            tools=self.tools or None,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            date=self.date,
        )
        return [request]


class CompletionBody(Body):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    @property
    def echoes(self) -> bool:
        return self.echo

    def requests(self, caller: str) -> list[Request]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: Any = [self.prompt] if is_one else self.prompt
        if len(prompts) * self.n > MOST_CHOICES:
            raise Refusal(
                400, f"{len(prompts)} prompts with an n of {self.n} are more than {MOST_CHOICES} choices", "n"
            )
        if self.best_of not in (None, self.n):
            raise Refusal(400, "best_of is supported only where it equals n", "best_of")
        scored = self.echo and self.logprobs is not None
        own = {"max_new_tokens": self.max_tokens, "logprobs": self.logprobs, "prompt_logprobs": scored}
        return [self._request(caller, prompt=prompt, **own) for prompt in prompts]
