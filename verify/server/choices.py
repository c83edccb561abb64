"""One choice of a response, whole or in chunks, in the form of each of the two endpoints."""

from collections.abc import Sequence
from typing import Any

from ...convert.text.answers import LogProb, Piece, Reply
from ...convert.text.requests import Language, Prepared
from ...convert.text.spelling import spell

Json = dict[str, Any]


class Choice:
    ID, WHOLE, CHUNK = "", "", ""  # the start of a response's id, and its `object`

    def __init__(self, language: Language, prepared: Prepared, index: int, echoes: bool) -> None:
        self.language, self.prepared, self.index, self.echoes = language, prepared, index, echoes

    def _name(self, token: int) -> str:
        return self.language.token_bytes(token).decode(errors="backslashreplace")

    def _logprobs(self, found: Sequence[LogProb]) -> Json:
        raise NotImplementedError

    def _form(self, content: Json, found: Sequence[LogProb | None], finish: str | None = None) -> Json:
        logprobs = self._logprobs(known) if (known := [x for x in found if x]) else None
        return {"index": self.index, **content, "logprobs": logprobs, "finish_reason": finish}

    def opening(self) -> list[Json]:
        raise NotImplementedError

    def chunk(self, piece: Piece) -> Json:
        raise NotImplementedError

    def closing(self, reply: Reply) -> list[Json]:
        raise NotImplementedError

    def whole(self, reply: Reply) -> Json:
        raise NotImplementedError


class ChatChoice(Choice):
    ID, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _logprobs(self, found: Sequence[LogProb]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(self.language.token_bytes(token))}

        said = (x for x in found if not (x.token in self.language.ends and x.token in self.language.special))
        content = [entry(x.token, x.logprob) | {"top_logprobs": [entry(*y) for y in x.likeliest]} for x in said]
        return {"content": content, "refusal": None}

    def opening(self) -> list[Json]:
        return [self._form({"delta": {"role": "assistant", "content": ""}}, [])]

    def chunk(self, piece: Piece) -> Json:
        reasoning = {"reasoning_content": piece.reasoning} if piece.reasoning else {}
        return self._form({"delta": {"content": piece.text} | reasoning}, [piece.logprob])

    def closing(self, reply: Reply) -> list[Json]:
        calls = [{"tool_calls": [{"index": index} | call]} for index, call in enumerate(reply.tool_calls)]
        return [*(self._form({"delta": x}, []) for x in calls), self._form({"delta": {}}, [], reply.finish_reason)]

    def whole(self, reply: Reply) -> Json:
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": reply.tool_calls}
        return self._form({"message": message}, reply.logprobs, reply.finish_reason)


class CompletionChoice(Choice):
    ID, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, language: Language, prepared: Prepared, index: int, echoes: bool) -> None:
        super().__init__(language, prepared, index, echoes)
        self._prompt = spell(language.tokenizer, prepared.ids) if prepared.text is None else prepared.text
        self._offset = 0 if echoes else len(self._prompt)

    def _logprobs(self, found: Sequence[LogProb]) -> Json:
        offsets = []
        for x in found:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self.language.token_bytes(x.token))  # characters begun
        tops = ([*x.likeliest, (x.token, x.logprob)] for x in found)
        return {
            "tokens": [self._name(x.token) for x in found],
            "token_logprobs": [x.logprob for x in found],
            "top_logprobs": [{self._name(token): logprob for token, logprob in top} for top in tops],
            "text_offset": offsets,
        }

    def _with_echo(self, text: str, found: Sequence[LogProb], finish: str | None) -> Json:
        """Nothing predicts the prompt's first token."""
        first = [LogProb(self.prepared.ids[0], 0.0, [])] * self.prepared.request.prompt_logprobs
        choice = self._form({"text": self._prompt + text}, [*first, *found], finish)
        if first:
            choice["logprobs"]["token_logprobs"][0] = choice["logprobs"]["top_logprobs"][0] = None
        return choice

    def opening(self) -> list[Json]:
        return [self._with_echo("", [], None)] if self.echoes else []

    def chunk(self, piece: Piece) -> Json:
        return self._form({"text": piece.text}, [piece.logprob])

    def closing(self, reply: Reply) -> list[Json]:
        return [self._form({"text": ""}, [], reply.finish_reason)]

    def whole(self, reply: Reply) -> Json:
        if self.echoes:
            return self._with_echo(reply.text, reply.prompt_logprobs + reply.logprobs, reply.finish_reason)
        return self._form({"text": reply.text}, reply.logprobs, reply.finish_reason)
