"""Answer OpenAI's HTTP API. A request gets the same bytes under any load, on any machine."""

import argparse
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from samebits.scripts.answering import engine_options, run_engine
from samebits.scripts.cli import option, positive

if TYPE_CHECKING:
    from samebits.verify.engine import Engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option(parser, "host", default="127.0.0.1", help="any but loopback needs an API key (default: 127.0.0.1)")
    option(parser, "port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    told = "repeatable. Other users of the machine can see it, but not the variable SAMEBITS_API_KEY"
    option(parser, "api_key", action="append", default=[], metavar="KEY", help=told)
    option(parser, "allow_host", action="append", default=[], metavar="NAME", help="for the Host header; repeatable")
    option(parser, "name", help="of the model, in requests (default: the folder's name, or the hub name)")
    option(parser, "context", type=positive, metavar="N", help="tokens in a request (default: the model's own)")
    option(parser, "queue", type=positive, default=256, metavar="N", help="choices that may wait (default: 256)")
    engine_options(parser, memory="4")


def run(args: argparse.Namespace) -> int:
    from samebits.verify.server.app import Service
    from samebits.verify.server.guard import Guard
    from samebits.verify.server.running import bind, serve

    if os.environ.get("RANK", "0") != "0":
        return run_engine(args, print)
    given = args.names["checkpoint"]
    names = (
        [args.name] if args.name else [Path(os.path.abspath(given)).name if given == args.checkpoint else given, given]
    )
    keys = args.api_key + (os.environ["SAMEBITS_API_KEY"].split(",") if "SAMEBITS_API_KEY" in os.environ else [])
    with closing(bind(args.host, args.port)) as bound:
        address, port = bound.getsockname()[:2]
        guard = Guard(address, keys, [args.host, *args.allow_host])

        def lead(engine: "Engine") -> None:
            url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
            told = f"serving '{names[0]}' at {url}, with a context of {engine.context} tokens"
            told += f"\nmodel hash {engine.model_hash}"
            serve(Service(engine, names, guard, args.queue), bound, lambda: print(told, file=sys.stderr, flush=True))

        return run_engine(args, lead, args.context)
