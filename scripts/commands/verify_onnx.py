"""The part of `samebits verify` that takes an ONNX model."""

import argparse
import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from samebits.scripts.cli import DIFFERENT, OK, staged_outputs, status
from samebits.scripts.once import refuse_unused

CHECKPOINT_OPTIONS = ("onnx", "prompt", "text", "base_model", "tensors_path", "report", "reproducer")


def is_onnx(given: str) -> bool:
    """The file, or a folder with a model.onnx and no checkpoint."""
    path = Path(given).expanduser()
    return path.suffix.lower() == ".onnx" or ((path / "model.onnx").is_file() and not (path / "samebits.json").exists())


def print_receipt(args: argparse.Namespace, verdict: Any) -> None:
    if args.replay and verdict.ok:
        print(f"not compared: {'; '.join(verdict.not_compared)}\nOK: the receipt is reproduced")
    if args.receipt and not verdict.ok:
        print("no receipt was written")


def run(args: argparse.Namespace, print_verdict: Callable[[Any], None]) -> int:
    from samebits.sparse_ops import BadInput
    from samebits.verify.onnx_models import verify_onnx
    from samebits.verify.receipts.kinds import GraphReceipt

    if not is_onnx(args.checkpoint):
        raise BadInput(f"--inputs goes with an ONNX model, which {args.checkpoint} is not")
    refuse_unused(args, "an ONNX model", *CHECKPOINT_OPTIONS)
    refuse_unused(args, "--replay", *("tokens", "expect", "receipt") if args.replay else ())
    refuse_unused(args, "--inputs", *("tokens", "seed") if args.inputs is not None else ())
    with ExitStack() as stack, status() as say:
        verdict = verify_onnx(
            args.checkpoint,
            inputs=args.inputs,
            tokens=args.tokens,
            seed=args.seed or 0,
            devices=args.devices,
            expect=args.expect,
            replay=args.replay and GraphReceipt.read(args.replay),
            receipt=staged_outputs(stack, args.overwrite, args.receipt)[0],
            status=say,
        )
    if args.json:
        print(json.dumps(verdict.as_json(), indent=1))
    else:
        print_verdict(verdict)
        if verdict.runtime_error is not None:
            print(f"ONNX Runtime is {verdict.runtime_error:.1e} away (norm of the error over norm of the outputs)")
        elif verdict.runtime_note:
            print(verdict.runtime_note)
        print_receipt(args, verdict)
    return OK if verdict.ok else DIFFERENT
