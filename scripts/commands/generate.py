"""Continue a prompt, or answer a chat. One seed gives one text on any machine."""

import argparse
import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samebits.scripts.answering import chosen_sampler, engine_options, run_engine, sampler_options, show
from samebits.scripts.cli import option, overwrite_option, positive, staged_outputs
from samebits.scripts.once import refuse_unused

if TYPE_CHECKING:
    from samebits.convert.text.answers import Reply
    from samebits.verify.engine import Engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option(parser, "prompt", metavar="TEXT", help="default: standard input, unless one of the two files is given")
    option(parser, "chat", action="store_true", help="send the prompt as a user's turn, through the chat template")
    option(parser, "system", metavar="TEXT", help="the system prompt; it implies --chat")
    option(parser, "messages", type=Path, metavar="FILE", help="a conversation in JSON, to which --prompt adds a turn")
    option(parser, "prompts", type=Path, metavar="FILE", help="JSON Lines; it prints a line of JSON for each")
    option(parser, "max_new_tokens", type=positive, default=128, metavar="N", help="default: 128")
    option(parser, "schema", type=Path, metavar="FILE", help="a JSON schema that the answer must follow")
    option(parser, "json", action="store_true", help="print JSON")
    option(parser, "logprobs", type=int, metavar="N", help="in JSON: each token's, and the N likeliest tokens'")
    option(parser, "receipt", type=Path, metavar="FILE", help="write a receipt, for `verify --replay`")
    overwrite_option(parser)
    sampler_options(parser)
    engine_options(parser)


def _line(reply: "Reply", labels: dict[str, Any]) -> str:
    names = ("text", "tokens", "finish_reason", "prompt_tokens", "first_token_seconds", "tokens_per_second")
    more = {"reasoning": reply.reasoning, "tool_calls": reply.tool_calls, "logprobs": list(map(asdict, reply.logprobs))}
    return json.dumps(
        labels | {name: getattr(reply, name) for name in names} | {key: x for key, x in more.items() if x}
    )


def _answer(args: argparse.Namespace, request: Any, engine: "Engine") -> None:
    from samebits.convert.text.asked import read_asked, read_standard_input
    from samebits.convert.text.spelling import spell

    asked = read_asked(args.messages) if args.messages else {}
    prompt = read_standard_input() if args.prompt is None and not asked else args.prompt
    prepared = engine.prepare(request(asked | ({} if prompt is None else {"prompt": prompt})))
    with ExitStack() as stack:
        (path,) = staged_outputs(stack, args.overwrite, args.receipt)
        if args.json:
            reply = engine.generate(prepared)
        else:
            echoes = prepared.request.messages is None and args.schema is None
            shown = [token for token in prepared.ids * echoes if token not in engine.language.special]
            reply = show(engine.stream(prepared), spell(engine.language.tokenizer, shown))
        if path:
            path.write_text(json.dumps(reply.receipt, indent=1) + "\n", encoding="utf-8")
    if args.json:
        print(_line(reply, {}))
    rate = f", then {reply.tokens_per_second:.1f} tokens/s" if reply.tokens_per_second else ""
    print(f"{len(reply.tokens)} tokens; first token in {reply.first_token_seconds * 1e3:.0f} ms{rate}", file=sys.stderr)


def _answer_each(args: argparse.Namespace, request: Any, engine: "Engine") -> None:
    """Every line is checked before the first is answered."""
    from samebits.convert.text.asked import read_each_asked
    from samebits.sparse_ops.errors import about

    records = read_each_asked(args.prompts)
    for place, asked in records:
        with about(place):
            engine.prepare(request(asked))
    replies = engine.generate_all(request(asked) for _, asked in records)
    for place, asked in records:
        with about(place):
            print(_line(next(replies), {"id": asked["id"]} if "id" in asked else {}), flush=True)


def run(args: argparse.Namespace) -> int:
    from samebits.convert.hub import read_json
    from samebits.convert.text.asked import as_request
    from samebits.sparse_ops import BadInput
    from samebits.verify.inputs import check_tokens

    refuse_unused(args, "--prompts", *("prompt", "messages", "receipt") if args.prompts else ())
    refuse_unused(args, "plain text; add --json", *() if args.json or args.prompts else ("logprobs",))
    check_tokens(args.max_new_tokens, "--max_new_tokens")
    if args.prompt is None and not (args.messages or args.prompts) and (sys.stdin is None or sys.stdin.isatty()):
        raise BadInput("give --prompt, --messages or --prompts, or a prompt on standard input")
    shared = {name: getattr(args, name) for name in ("max_new_tokens", "stop", "logprobs")}
    shared |= {"sampler": chosen_sampler(args), "schema": args.schema and read_json(args.schema)}
    request = partial(as_request, chat=args.chat, system=args.system, receipt=bool(args.receipt), **shared)
    return run_engine(args, partial(_answer_each if args.prompts else _answer, args, request))
