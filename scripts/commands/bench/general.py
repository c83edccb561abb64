"""The part of `samebits bench` that times general models."""

import argparse
import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from samebits.scripts.cli import OK, option, positive, print_table, staged_outputs, status
from samebits.scripts.once import refuse_unused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with `general` or an ONNX file as the subject")
    option(group, "models", nargs="+", metavar="NAME", help="of those that `general` times (default: all)")
    option(group, "batch", type=positive, default=8, metavar="N", help="sequences or images (default: 8)")
    option(group, "length", type=positive, default=128, metavar="N", help="of the other free axes (default: 128)")


def is_general(subject: str) -> bool:
    return subject == "general" or subject.lower().endswith(".onnx")


def run(args: argparse.Namespace) -> int:
    import torch

    from samebits.sparse_ops import BadInput
    from samebits.verify.bench import general, suite
    from samebits.verify.bench.timing import OURS

    if args.device != "cpu":
        raise BadInput("general models are timed on the cpu only")
    refuse_unused(
        args, "general models", "plot", "only", "contexts", "peers", "sparsity", "bits", "tokens", "prompt_tokens"
    )
    refuse_unused(args, "an ONNX file", *["models"] * (args.subject != "general"))
    if args.output and args.output.suffix != ".json":
        raise BadInput("general models take a .json --output")
    torch.set_num_threads(args.threads or torch.get_num_threads())
    names = (args.models or list(general.MODELS)) if args.subject == "general" else [args.subject]
    with ExitStack() as stack:
        (output,), found = staged_outputs(stack, args.overwrite, args.output), []
        with status() as say, TemporaryDirectory(prefix="samebits-") as scratch:
            machine = suite.machine(torch.device("cpu"))
            for name in names:
                say(f"timing {name}")
                found.append(general.compare(name, args.batch, args.length, args.rounds, Path(scratch)))
        print("{processor}, {isa}, {threads} threads".format(**machine))
        rows = (
            [
                x.model,
                f"{x.seconds[OURS] * 1e3:.1f}",
                peer,
                f"{theirs * 1e3:.1f}",
                f"{x.seconds[OURS] / theirs:.2f}×",
                f"{x.error:.1e}",
            ]
            for x in found
            for peer, theirs in x.seconds.items()
            if peer != OURS
        )
        print_table(["model", ">our ms", "stock float32", ">its ms", ">our time over its", ">error"], rows)
        if output:
            content = {"machine": machine, "batch": args.batch, "length": args.length, "rows": list(map(asdict, found))}
            output.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    return OK
