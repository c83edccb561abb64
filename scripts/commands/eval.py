"""Measure a checkpoint's perplexity on a text."""

import argparse
import json
import math
from dataclasses import asdict
from functools import partial

from samebits.scripts.cli import OK, checkpoint_argument, device_option, option, positive
from samebits.scripts.progress import phases


def add_arguments(parser: argparse.ArgumentParser) -> None:
    checkpoint_argument(parser)
    option(parser, "text", required=True, metavar="FILE", help="UTF-8 text, .jsonl or .json")
    option(parser, "context", type=positive, default=512, metavar="N", help="tokens in a window (default: 512)")
    option(parser, "windows", type=positive, metavar="N", help="use only the first N (default: all)")
    option(parser, "base_model", metavar="MODEL", help="also compare with this model in stock float32")
    device_option(parser)
    option(parser, "json", action="store_true", help="print JSON")


def _shown(perplexity: float | None, loss: float | None) -> str:
    return f"{perplexity:.3f}" if perplexity is not None and perplexity < 1e15 else f"exp({loss:.6g})"


def run(args: argparse.Namespace) -> int:
    from samebits.verify.quality.evaluation import evaluate

    with phases() as report:
        advance = partial(report, "evaluating")
        x = evaluate(
            args.checkpoint,
            args.text,
            context=args.context,
            windows=args.windows,
            base_model=args.base_model,
            device=args.device,
            advance=advance,
        )
    if args.json:
        # JSON has no infinity.
        figures = {key: value if math.isfinite(value or 0) else None for key, value in asdict(x).items()}
        print(json.dumps(figures, indent=1))
        return OK
    ours = _shown(x.perplexity, x.loss)
    print(f"perplexity {ours} on {x.windows} separate windows of {x.context} tokens ({x.tokens:,} predicted)")
    if args.base_model:
        theirs = _shown(x.base_perplexity, x.base_loss)
        print(f"base model {theirs}; mean KL {x.mean_kl:.3g}; top-1 agreement {x.top1_agreement:.1%}")
    return OK
