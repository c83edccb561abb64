"""What `generate`, `chat` and `serve` share: the engine's options, and the sampler's."""

import argparse
import json
import math
import re
import signal
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from samebits.scripts.cli import OK, checkpoint_argument, device_option, option, positive
from samebits.scripts.startup import has_started

if TYPE_CHECKING:
    from samebits.convert.text.answers import Reply
    from samebits.sparse_ops import Sampler
    from samebits.verify.engine import Engine

RANDOM = ("temperature", "top_k", "top_p", "min_p", "seed")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


def _gigabytes(text: str) -> int:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number of gigabytes")
    return int(float(text) * 1e9)


def _bias(text: str) -> tuple[int, float]:
    try:
        token, bias = text.split("=")
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a token id and a number, such as 504=-100") from None


def engine_options(parser: argparse.ArgumentParser, memory: str | None = None) -> None:
    checkpoint_argument(parser)
    parser.set_defaults(starts_quickly=True)
    group = parser.add_argument_group("speed and memory, none of which changes an answer")
    option(group, "draft", metavar="CKPT", help="a small model with the same tokenizer, which guesses ahead")
    device_option(group)
    told = f"the cache's budget (default: {memory or '2, or what one request needs'})"
    option(group, "memory", type=_gigabytes, default=memory, metavar="GB", help=told)
    option(group, "batch", type=positive, default=32, metavar="N", help="sequences that run at once (default: 32)")
    option(group, "no_prefix_cache", action="store_true", help="keep nothing of one request for the next")
    option(group, "no_prompt_lookup", action="store_true", help="make no guesses from the text itself")


def sampler_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    option(group, "temperature", type=float, help="0 is greedy (default: 0, or 1 with any of the next four)")
    option(group, "top_k", type=int, metavar="K", help="sample from the K likeliest tokens")
    option(group, "top_p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P")
    option(group, "min_p", type=float, metavar="P", help="sample from tokens at least P times as likely as the first")
    option(group, "seed", type=int, help="default: 0")
    option(group, "repetition_penalty", type=float, metavar="X", help="divides the logits of tokens seen (default: 1)")
    option(group, "presence_penalty", type=float, metavar="X", help="is taken from those of new tokens (default: 0)")
    option(group, "frequency_penalty", type=float, metavar="X", help="the same, for each use (default: 0)")
    option(group, "logit_bias", type=_bias, action="append", default=[], metavar="ID=X", help="is added; repeatable")
    option(group, "stop", action="append", default=[], metavar="TEXT", help="end before this text; repeatable")


def chosen_sampler(args: argparse.Namespace) -> "Sampler":
    from samebits.sparse_ops import BadInput, Sampler

    if len(dict(args.logit_bias)) < len(args.logit_bias):
        raise BadInput("--logit_bias names a token twice")
    given = {name: value for name in (*RANDOM, *PENALTIES) if (value := getattr(args, name)) is not None}
    default: dict[str, Any] = {"temperature": 1.0} if given.keys() & RANDOM else {}
    return Sampler(logit_bias=dict(args.logit_bias), **default | given)


def run_engine(args: argparse.Namespace, lead: Callable[["Engine"], None], context: int | None = None) -> int:
    """Under torchrun, rank 0 does `lead`, and decides when the others stop."""
    from samebits.verify.engine import Engine

    options = {"device": args.device, "memory": args.memory, "batch": args.batch, "context": context}
    options |= {"prefix_cache": not args.no_prefix_cache, "prompt_lookup": not args.no_prompt_lookup}
    with Engine(args.checkpoint, args.draft, tensor_parallel=True, **options) as engine:
        has_started()
        if engine.ranks.rank:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, signal.SIG_IGN)
            engine.follow()
        else:
            lead(engine)
    return OK


def _printable(text: str) -> str:
    """A terminal would obey the control characters in a model's text."""
    shown = re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return (shown if sys.stdout.isatty() else text).encode(encoding, "backslashreplace").decode(encoding)


def show(pieces: Iterable["str | Reply"], before: str = "") -> "Reply":
    """Prints an answer as it comes, and then a line for each tool call."""
    print(_printable(before), end="", flush=True)
    for piece in pieces:
        if isinstance(piece, str):
            print(_printable(piece), end="", flush=True)
    assert not isinstance(piece, str)
    if piece.reasoning and piece.finish_reason == "length" and not piece.text:
        print("the tokens ran out while the model was still reasoning; raise --max_new_tokens", file=sys.stderr)
    lines = [json.dumps(call["function"]) for call in piece.tool_calls]
    print("\n".join([""] * bool(piece.text or not lines) + lines), flush=True)
    return piece
