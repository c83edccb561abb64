"""The receipt of a generation, version 2: the whole request, and what it gave."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch

from ...convert.digest import tensor_digest
from ...convert.receipts import GENERATION, check_fields, read_receipt
from ...convert.text.answers import Answer
from ...convert.text.requests import Request
from ...sparse_ops import BadInput, Sampler
from ...sparse_ops.errors import about
from .kinds import (
    COMMON,
    RESULT,
    SAMPLING,
    VERIFICATION,
    Receipt,
    check_ids,
    generation_hash,
    generation_layers,
    software_here,
)

NUMBER = int | float
FULL_SAMPLING = SAMPLING | {x.name: NUMBER for x in fields(Sampler) if x.name not in SAMPLING} | {"logit_bias": dict}
ASKED: dict[str, Any] = {
    "messages": list | None,
    "tools": list | None,
    "tool_choice": str | dict,
    "parallel_tool_calls": bool,
}
ASKED |= {"schema": dict | None, "stop": list, "max_new_tokens": int, "date": str | None}
FOUND = {"rendered_prompt": str | None, "end_tokens": list, "finish_reason": str, "tool_calls": list}


def shown_prompt(request: Request) -> str | None:
    """The text that was continued, or a chat's last message."""
    prompt = request.messages[-1].get("content") if request.messages else request.prompt
    return prompt if isinstance(prompt, str) else None


@dataclass(frozen=True, kw_only=True)
class GenerationReceipt(Receipt):
    messages: list[dict[str, Any]] | None
    tools: list[dict[str, Any]] | None
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    schema: dict[str, Any] | None
    stop: list[str]
    max_new_tokens: int
    date: str | None  # if the chat template reads it
    rendered_prompt: str | None  # None for a prompt of token ids
    end_tokens: list[int]
    finish_reason: str
    tool_calls: list[dict[str, Any]]

    def as_json(self) -> dict[str, Any]:
        return GENERATION.versions | asdict(self)

    def request(self) -> Request:
        sampling: Any = self.sampling
        if odd := [
            key for key in sampling["logit_bias"] if not (key.isdecimal() and len(key) < 10 and key == str(int(key)))
        ]:
            raise BadInput(f"its logit_bias has the key {odd[0]!r}, which is not a token id")
        sampler = Sampler(**sampling | {"logit_bias": {int(key): x for key, x in sampling["logit_bias"].items()}})
        prompt = None if self.messages is not None else self.input_ids if self.prompt is None else self.prompt
        return Request(prompt, sampler=sampler, receipt=True, **{name: getattr(self, name) for name in ASKED})

    @classmethod
    def read(cls, path: str | Path) -> Self:
        content = read_receipt(Path(path), GENERATION)
        with about(path):
            check_fields(content, COMMON | VERIFICATION | RESULT | ASKED | FOUND, "this generation")
            check_fields(content["sampling"], FULL_SAMPLING, "its 'sampling'")
            check_ids(content)
            (receipt := cls(**content)).request()
        return receipt

    @classmethod
    def of(cls, answer: Answer, model_hash: str) -> Self:
        """The output hash is of the logits as they were decoded. The layers' hashes come from a prefill afterwards."""
        prepared, reply = answer.prepared, answer.reply()
        request, states = prepared.request, [digest.hexdigest() for digest in answer.evidence.states]
        biases = {str(token): bias for token, bias in request.sampler.logit_bias.items()}
        asked: dict[str, Any] = {name: getattr(request, name) for name in ASKED}
        asked |= {"stop": request.stops, "max_new_tokens": prepared.limit, "date": prepared.date}
        return cls(
            model_hash=model_hash,
            input_ids=prepared.ids,
            input_hash=tensor_digest(torch.tensor([prepared.ids])),
            output_hash=generation_hash(reply.tokens, answer.evidence.logits),
            layers=dict(zip(generation_layers(len(states) - 2), states, strict=True)),
            prompt=shown_prompt(request),
            chat=request.messages is not None,
            sampling=asdict(request.sampler) | {"logit_bias": biases},
            new_tokens=reply.tokens,
            text=reply.text,
            seconds=round(reply.seconds, 3),
            software=software_here(*["llguidance"] * (prepared.matcher is not None)),
            **asked,
            rendered_prompt=prepared.text,
            end_tokens=answer.language.ends,
            finish_reason=reply.finish_reason,
            tool_calls=reply.tool_calls,
        )
