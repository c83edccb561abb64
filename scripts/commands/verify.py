"""Run a checkpoint or an ONNX model on every kernel and runtime present, and compare the hashes."""

import argparse
import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from samebits.scripts.cli import (
    DIFFERENT,
    OK,
    checkpoint_argument,
    option,
    overwrite_option,
    positive,
    print_table,
    staged_outputs,
    status,
    with_suffix,
)
from samebits.scripts.once import refuse_unused

if TYPE_CHECKING:
    from samebits.sparse_ops.parallel.ranks import Ranks
    from samebits.verify import Verdict

TEXT_TOKENS = 1024
CHECKPOINT_OPTIONS = ("onnx", "prompt", "text", "base_model", "tensors_path", "adapter", "reproducer")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    checkpoint_argument(parser, "CKPT|MODEL.onnx")
    option(
        parser, "devices", type=lambda x: x.replace(",", " ").split(), help="such as cpu,cuda (default: all present)"
    )
    option(parser, "onnx", metavar="DIR", help="an export to check (default: a temporary one)")
    source = parser.add_mutually_exclusive_group()
    option(source, "prompt", metavar="TEXT", help="the input (default: seeded token ids)")
    option(source, "text", type=Path, metavar="FILE", help="take the input from the start of a UTF-8 file")
    option(source, "seed", type=int, help="of the token ids (default: 0)")
    option(source, "replay", type=Path, metavar="FILE", help="run a receipt again")
    option(parser, "tokens", type=positive, help=f"how many to use (default: 48 seeded, {TEXT_TOKENS} of a file)")
    option(parser, "inputs", metavar="FILE", help="an ONNX model's inputs, as .npz or .safetensors (default: seeded)")
    option(parser, "expect", metavar="HASH", help="the output hash that someone else got")
    option(parser, "base_model", metavar="MODEL", help="rebuild from the sources, and compare with stock float32")
    option(parser, "tensors_path", metavar="DIR", help="the factors that go with --base_model")
    option(parser, "adapter", metavar="DIR", help="the adapter that goes with --base_model")
    option(parser, "receipt", type=Path, metavar="FILE", help="if all runs agree, write a receipt")
    option(
        parser, "report", type=with_suffix(".html", ".xlsx", ".csv"), metavar="FILE", help="write .html, .xlsx or .csv"
    )
    option(parser, "reproducer", type=Path, metavar="FILE", help="for a differing module's inputs (default: temporary)")
    overwrite_option(parser)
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
    if verdict.runtime_error is not None:
        print(f"ONNX Runtime is {verdict.runtime_error:.1e} away (norm of the error over norm of the outputs)")
    elif verdict.runtime_note:
        print(verdict.runtime_note)
    for problem in verdict.problems:
        print(f"FAILED: {problem}")
    for divergence in verdict.divergences:
        print(divergence)
    if verdict.ok and len(verdict.runs) > 1:
        split = f", with the model split over {verdict.world_size} processes" if verdict.world_size > 1 else ""
        print(f"OK: all {len(verdict.runs)} runs gave the same bytes{split}")


def _is_onnx(given: str) -> bool:
    """The file, or a folder with a model.onnx and no checkpoint."""
    path = Path(given).expanduser()
    return path.suffix.lower() == ".onnx" or ((path / "model.onnx").is_file() and not (path / "samebits.json").exists())


def _of_graph(args: argparse.Namespace, say: Callable[[str], None]) -> "Verdict":
    from samebits.verify.onnx_models import verify_onnx
    from samebits.verify.receipts.kinds import GraphReceipt

    options = {name: getattr(args, name) for name in ("inputs", "tokens", "devices", "expect")}
    replay, with_receipt = args.replay and GraphReceipt.read(args.replay), args.receipt is not None
    return verify_onnx(
        args.checkpoint, seed=args.seed or 0, replay=replay, with_receipt=with_receipt, status=say, **options
    )


def _of_checkpoint(args: argparse.Namespace, ranks: "Ranks", say: Callable[[str], None]) -> "Verdict":
    from samebits.convert.text.tokens import read_pieces
    from samebits.verify import verify_checkpoint
    from samebits.verify.divergence import check_reproducers
    from samebits.verify.receipts.replay import read_any_receipt, replay_receipt

    if args.reproducer:
        ranks.from_first(lambda: check_reproducers(args.reproducer, args.overwrite))
    shared = {"devices": args.devices, "tensor_parallel": True, "onnx": args.onnx, "reproducer": args.reproducer}
    if args.replay:
        receipt = ranks.from_first(lambda: read_any_receipt(args.replay))
        return replay_receipt(args.checkpoint, receipt, status=say, **shared)
    ranks.from_first(lambda: args.text and args.text.stat().st_size)  # a wrong path is an error before the long part
    return verify_checkpoint(
        args.checkpoint,
        prompt=read_pieces(args.text) if args.text else args.prompt,
        tokens=args.tokens or (TEXT_TOKENS if args.text else None),
        seed=args.seed or 0,
        expect=args.expect,
        base_model=args.base_model,
        adapter=args.adapter,
        tensors_path=args.tensors_path,
        with_receipt=args.receipt is not None,
        status=say,
        **shared,
    )


def run(args: argparse.Namespace) -> int:
    from samebits.sparse_ops.parallel.ranks import Ranks, join_ranks

    if is_graph := _is_onnx(args.checkpoint):
        refuse_unused(args, "an ONNX model", *CHECKPOINT_OPTIONS)
        refuse_unused(args, "--inputs", *("tokens", "seed") if args.inputs is not None else ())
    else:
        refuse_unused(args, "a checkpoint; --inputs goes with an ONNX model", "inputs")
    refuse_unused(
        args,
        "--replay",
        *("tokens", "expect", "base_model", "tensors_path", "adapter", "receipt") if args.replay else (),
    )
    ranks = Ranks() if is_graph else join_ranks()
    with ExitStack() as stack, status() as say:
        receipt, report = ranks.from_first(lambda: staged_outputs(stack, args.overwrite, args.receipt, args.report))
        verdict = _of_graph(args, say) if is_graph else _of_checkpoint(args, ranks, say)
        if ranks.rank:  # a failing status here would have torchrun stop rank 0 before it had said why
            return OK
        if receipt and verdict.receipt:
            verdict.receipt.write(receipt)
        if report:
            from samebits.verify.report.page import write_report

            write_report(report, verdict, args.names["checkpoint"])
    if args.json:
        print(json.dumps(verdict.as_json(), indent=1))
    else:
        print_verdict(verdict)
        if args.replay and verdict.ok:
            print(f"not compared: {'; '.join(verdict.not_compared)}\nOK: the receipt is reproduced")
        if args.receipt and not verdict.ok:
            print("no receipt was written")
    return OK if verdict.ok else DIFFERENT
