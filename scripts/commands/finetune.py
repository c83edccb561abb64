"""Train a checkpoint's non-zeros on a text, with the same result on any machine."""

import argparse
import time
from contextlib import ExitStack
from dataclasses import fields
from datetime import timedelta
from pathlib import Path

from samebits.scripts.cli import (
    DIFFERENT,
    OK,
    checkpoint_argument,
    console,
    device_option,
    option,
    overwrite_option,
    positive,
    staged_outputs,
)
from samebits.scripts.once import refuse_unused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "After a kill, the same command goes on from OUTPUT.partial. The receipt is OUTPUT/finetune.json."
    checkpoint_argument(parser)
    option(parser, "text", required=True, metavar="FILE", help="UTF-8 text, .jsonl or .json")
    option(parser, "output", required=True, metavar="CKPT2", help="the checkpoint folder to write")
    option(parser, "base_model", metavar="MODEL", help="learn this model's probabilities on the text, not the text")
    option(parser, "steps", type=positive, metavar="N", help="default: 100")
    option(parser, "seed", type=int, help="of the order of the text, and of dropout (default: 0)")
    option(parser, "optimizer", choices=("adamw", "lamb"), help="default: adamw")
    option(parser, "learning_rate", type=float, metavar="RATE", help="relative to a factor's size (default: 2e-4)")
    option(parser, "batch", type=positive, metavar="N", help="sequences in a step (default: 1)")
    option(parser, "context", type=positive, metavar="N", help="tokens in a sequence (default: 256)")
    option(parser, "clip", type=float, metavar="NORM", help="the largest gradient norm (default: 1)")
    option(parser, "dropout", type=float, metavar="P", help="of attention's probabilities (default: 0)")
    device_option(parser)
    option(parser, "save_every", type=positive, default=10, metavar="N", help="steps between saves (default: 10)")
    option(parser, "receipt", type=Path, metavar="FILE", help="also write the receipt here")
    option(parser, "replay", type=Path, metavar="FILE", help="take the settings from a receipt, and check each step")
    overwrite_option(parser)


class StepLines:
    """A line for each step on standard error, since a step takes seconds and the losses are worth keeping."""

    def __init__(self, steps: int) -> None:
        self.steps, self.screen = steps, console(stderr=True)
        self.first: tuple[int, float] | None = None

    def __call__(self, step: int, loss: float) -> None:
        pace = ""
        if self.first is None:
            self.first, pace = (step, time.monotonic()), f", resumed after step {step - 1}" if step > 1 else ""
        else:
            each = (time.monotonic() - self.first[1]) / (step - self.first[0])
            pace = f", {each:.1f} s a step, {timedelta(seconds=round(each * (self.steps - step)))} left"
        self.screen.print(f"step {step}/{self.steps}: loss {loss:.4f}{pace}")


def run(args: argparse.Namespace) -> int:
    from samebits.convert.finetune import Differs, Settings, TrainingReceipt, finetune
    from samebits.sparse_ops import BadInput

    given = {x.name: getattr(args, x.name) for x in fields(Settings) if getattr(args, x.name) is not None}
    refuse_unused(args, "--replay", *given if args.replay else ())
    replay = args.replay and TrainingReceipt.read(args.replay)
    settings = replay.settings if replay else Settings(**given)
    if args.receipt and args.receipt.resolve().is_relative_to(Path(args.output).resolve()):
        raise BadInput("--receipt must be outside the output, which holds its own copy")
    with ExitStack() as stack:
        (copy,) = staged_outputs(stack, args.overwrite, args.receipt)
        try:
            receipt = finetune(
                args.checkpoint,
                args.text,
                args.output,
                settings,
                base_model=args.base_model,
                device=args.device,
                save_every=args.save_every,
                replay=replay,
                overwrite=args.overwrite,
                progress=StepLines(settings.steps),
            )
        except Differs as difference:
            print(f"FAILED: {difference}")
            return DIFFERENT
        if copy:
            receipt.write(copy)
    print(f"wrote {args.output}\nmodel   {receipt.output_hash}")
    if replay:
        print("OK: the receipt is reproduced")
    return OK
