"""Talk with a model in the terminal. /reset forgets the conversation, and /exit or Ctrl-D ends it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from samebits.scripts.answering import chosen_sampler, engine_options, run_engine, sampler_options, show
from samebits.scripts.cli import option, positive

if TYPE_CHECKING:
    from samebits.verify.engine import Engine

HELP = "/reset forgets the conversation, /exit or Ctrl-D ends it, and a last \\ continues a line"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option(parser, "system", metavar="TEXT", help="the system prompt")
    option(parser, "max_new_tokens", type=positive, metavar="N", help="in an answer (default: to the context's end)")
    sampler_options(parser)
    engine_options(parser)


def _turns() -> Iterator[str]:
    """A line that ends in a backslash goes on in the next."""
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  it gives `input` its editing keys
    lines: list[str] = []
    with suppress(EOFError):
        while True:
            try:
                lines.append(input((". " if lines else "> ") * is_typed).removeprefix("\ufeff").removesuffix("\r"))
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                lines = []
                print(f"\n[{HELP}]", file=sys.stderr)
                continue
            if not lines[-1].endswith("\\"):
                yield "\n".join([*(line[:-1] for line in lines[:-1]), lines[-1]])
                lines = []
    if lines:
        yield "\n".join(line[:-1] for line in lines)


def _talk(args: argparse.Namespace, request: Any, engine: "Engine") -> None:
    from samebits.sparse_ops import BadInput
    from samebits.sparse_ops.errors import about

    start = [] if args.system is None else [{"role": "system", "content": args.system}]
    engine.prepare(request(messages=[*start, {"role": "user", "content": "Hello"}]))  # refuses before anyone types
    messages = start
    for number, turn in enumerate(filter(str.strip, _turns()), 1):
        if turn.strip() == "/exit":
            return
        if turn.strip() == "/help":
            print(f"[{HELP}]", file=sys.stderr)
            continue
        if turn.strip() == "/reset":
            messages = start
            continue
        asked = [*messages, {"role": "user", "content": turn}]
        try:
            with about(f"turn {number}"), closing(engine.stream(request(messages=asked))) as pieces:
                messages = [*asked, {"role": "assistant", "content": show(pieces).text}]
        except (BadInput, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\n[{str(error) or 'stopped'}; that turn is forgotten, and /reset forgets all]", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    from samebits.convert.text.requests import Request

    request = partial(Request, max_new_tokens=args.max_new_tokens, sampler=chosen_sampler(args), stop=args.stop)
    return run_engine(args, partial(_talk, args, request))
