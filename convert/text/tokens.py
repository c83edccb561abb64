"""Users' texts and chats, as token ids."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from ...sparse_ops import BadInput
from ..hub import refuse_lfs_pointer

# In characters. A tokenizer takes over a hundred bytes for each one that it is given at once.
CHUNK, MARGIN = 2**15, 2**9

DATE_FORMAT = "%Y-%m-%d %H:%M:%S"
# transformers passes only plain data to a template, so this asks for each format that it has no answer to yet.
ASKING = "samebits needs the date as "
CLOCK = (
    "{% macro strftime_now(format) %}"
    f"{{{{ samebits_dates[format] if format in samebits_dates else raise_exception('{ASKING}' ~ format) }}}}"
    "{% endmacro %}\n"
)

Token = tuple[int, int, int]  # its id, and the characters at which it starts and ends


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    refuse_lfs_pointer(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise BadInput(f"{path} is not UTF-8 text: it has the byte {byte:#04x}; save it as UTF-8") from error


def read_pieces(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        yield from iter(partial(file.read, CHUNK), "")


def check_unicode(text: str, what: str = "the text") -> str:
    if half := re.search(r"[\ud800-\udfff]", text):
        raise BadInput(
            f"character {half.start() + 1} of {what} is {half[0]!a}, which is half of a surrogate pair "
            "or a byte that is not UTF-8; remove it"
        )
    return text


def _chunks(pieces: Iterable[str]) -> Iterator[str]:
    """The same text, cut anew every `CHUNK` characters."""
    rest = ""
    for piece in pieces:
        rest += check_unicode(piece)
        whole = len(rest) - len(rest) % CHUNK
        yield from (rest[start : start + CHUNK] for start in range(0, whole, CHUNK))
        rest = rest[whole:]
    yield rest


def _tokens(tokenizer: Any, text: str) -> list[Token]:
    found = tokenizer(text, verbose=False, return_offsets_mapping=True)
    return [(token, *span) for token, span in zip(found.input_ids, found.offset_mapping, strict=True)]


def _seam(tokens: list[Token], start: int) -> tuple[int, list[Token]]:
    """The tokens that begin in the `MARGIN` characters from `start`, placed from there, and the index of the first."""
    inside = [index for index, (_, begin, _) in enumerate(tokens) if start <= begin < start + MARGIN]
    return min(inside, default=0), [(tokens[i][0], tokens[i][1] - start, tokens[i][2] - start) for i in inside]


def _id_runs(tokenizer: Any, chunks: Iterator[str]) -> Iterator[list[int]]:
    """Tokenises overlapping stretches, and passes from one to the next where both give the same tokens.

    A cut changes only the tokens near it. Where it reaches further, as in a long run of digits, the two disagree,
    and the stretch is made twice as long instead.
    """
    text = next(chunks)
    tokens, first = _tokens(tokenizer, text), 0
    for chunk in chunks:
        following = text[-3 * MARGIN :] + chunk
        later = _tokens(tokenizer, following)
        (last, ours), (resume, theirs) = _seam(tokens, len(text) - 2 * MARGIN), _seam(later, MARGIN)
        if ours and ours == theirs:
            yield [token for token, _, _ in tokens[first:last]]
            text, tokens, first = following, later, resume
        else:
            text += chunk + "".join(islice(chunks, len(text) // CHUNK - 1))
            tokens = _tokens(tokenizer, text)
    yield [token for token, _, _ in tokens[first:]]


def token_ids(tokenizer: Any, text: str | Iterable[str], limit: int | None = None) -> Tensor:
    """The first `limit` of the ids that the whole text has. It may come in pieces, which are read only as needed."""
    chunks = _chunks([text] if isinstance(text, str) else text)
    # Only the tokenizers library says where its tokens lie.
    runs = _id_runs(tokenizer, chunks) if tokenizer.is_fast else [tokenizer("".join(chunks), verbose=False).input_ids]
    parts, count = [], 0
    for run in runs:
        parts.append(torch.tensor(run, dtype=torch.int64))
        if limit is not None and (count := count + len(run)) >= limit:
            break
    return torch.cat(parts)[:limit]


def reads_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def chat_text(
    tokenizer: Any, messages: list[dict[str, Any]], add_generation_prompt: bool, now: datetime, tools: Any = None
) -> str:
    """As the chat template renders it at the time `now`. It holds its own special tokens."""
    if not tokenizer.chat_template:
        raise BadInput("this model has no chat template, so it cannot take a chat; give plain text")
    dates: dict[str, str] = {}
    while True:
        try:
            options = {"add_generation_prompt": add_generation_prompt, "tools": tools, "samebits_dates": dates}
            template = CLOCK + tokenizer.get_chat_template(tools=tools)
            text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            asked = str(error).removeprefix(ASKING)
            if asked == str(error) or asked in dates:
                raise BadInput(f"the model's chat template fails: {' '.join(str(error).split())}") from error
            dates[asked] = now.strftime(asked)
        else:
            return check_unicode(text)
