"""Run a checkpoint on every kernel and runtime present, and compare the hashes."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from samebits.scripts.cli import DIFFERENT, OK, option, positive, print_table, status

if TYPE_CHECKING:
    from samebits.verify import Verdict

TEXT_TOKENS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT")
    option(parser, "onnx", metavar="DIR", help="an export to check (default: a temporary one)")
    source = parser.add_mutually_exclusive_group()
    option(source, "prompt", metavar="TEXT", help="the input (default: seeded token ids)")
    option(source, "text", type=Path, metavar="FILE", help="take the input from the start of a UTF-8 file")
    option(source, "seed", type=int, default=0, help="of the token ids (default: 0)")
    option(parser, "tokens", type=positive, help=f"how many to use (default: 48 seeded, {TEXT_TOKENS} of a file)")
    option(parser, "expect", metavar="HASH", help="the output hash that someone else got")
    option(parser, "base_model", metavar="MODEL", help="rebuild from the sources, and compare with stock float32")
    option(parser, "tensors_path", metavar="DIR", help="the factors that go with --base_model")
    option(parser, "json", action="store_true", help="print JSON instead of a table")


def print_verdict(verdict: "Verdict") -> None:
    if verdict.runs:
        print(f"model   {verdict.model_hash}\ninput   {verdict.input_hash}\noutput  {verdict.output_hash}\n")
        rows = ([x.runner, x.device, (x.hash or "none")[:16], f"{x.seconds:.2f}", x.kernel] for x in verdict.runs)
        print_table(["runner", "device", "hash", ">seconds", "kernel"], rows)
        print()
    if quality := verdict.quality:
        print(
            f"against stock float32 transformers on {quality.tokens} tokens: "
            f"mean KL {quality.mean_kl:.2e}, top-1 agreement {quality.top1_agreement:.1%}"
        )
    for problem in verdict.problems:
        print(f"FAILED: {problem}")
    if verdict.ok:
        print(f"OK: all {len(verdict.runs)} runs gave the same bytes")


def run(args: argparse.Namespace) -> int:
    from samebits.convert.texts import read_text
    from samebits.verify import verify_checkpoint

    with status() as say:
        verdict = verify_checkpoint(
            args.checkpoint,
            onnx=args.onnx,
            prompt=read_text(args.text) if args.text else args.prompt,
            tokens=args.tokens or (TEXT_TOKENS if args.text else None),
            seed=args.seed,
            expect=args.expect,
            base_model=args.base_model,
            tensors_path=args.tensors_path,
            status=say,
        )
    if args.json:
        print(json.dumps({"ok": verdict.ok} | asdict(verdict), indent=1))
    else:
        print_verdict(verdict)
    return OK if verdict.ok else DIFFERENT
