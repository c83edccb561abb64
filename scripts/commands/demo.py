"""Convert, export, verify and run a small seeded model. Needs no network."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from samebits.scripts.cli import DIFFERENT, OK, status
from samebits.scripts.commands.verify import print_verdict
from samebits.scripts.summary import print_summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    from samebits.convert import convert, export_onnx, load
    from samebits.convert.synthetic import SHAPES, write_sources
    from samebits.sparse_ops import Sampler
    from samebits.sparse_ops.engine.job import Job
    from samebits.sparse_ops.engine.scheduler import Scheduler
    from samebits.verify import verify_checkpoint
    from samebits.verify.inputs import seeded_ids
    from samebits.verify.pinned import DEMO_OUTPUT

    with TemporaryDirectory(prefix="samebits-") as name:
        checkpoint, onnx = Path(name, "checkpoint"), Path(name, "onnx")
        print("1. Convert a seeded Llama and its factors")
        base, factors = write_sources(Path(name), SHAPES["small"])
        print_summary(convert(base, factors, checkpoint), each=False)
        print("\n2. Load it and sample token ids")
        model = load(checkpoint)
        job = Job(seeded_ids(model.config.vocab_size, 8)[0].tolist(), 16, Sampler(temperature=1))
        Scheduler(model.for_engine()).run(job)
        print(*job.tokens[job.prompt_length :])
        print("\n3. Export it to ONNX, and verify")
        export_onnx(model, onnx)
        with status() as say:
            verdict = verify_checkpoint(
                checkpoint, onnx=onnx, expect=DEMO_OUTPUT, base_model=base, tensors_path=factors, status=say
            )
    print_verdict(verdict)
    print(f"\ncomputed  {verdict.output_hash}\nexpected  {DEMO_OUTPUT}")
    return OK if verdict.ok else DIFFERENT
