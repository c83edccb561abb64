"""`bench --base_model`: checkpoints beside llama.cpp's files of the same model."""

import argparse
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from samebits.scripts.cli import OK, option, positive, print_table, staged_outputs, status
from samebits.scripts.once import refuse_unused

OPTIONS = ("also", "text", "windows", "calibration", "gguf")
TYPES = ["Q4_0", "IQ4_XS", "Q4_K_M", "Q8_0"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("size, KL and speed beside llama.cpp's files of a real model")
    option(group, "base_model", metavar="MODEL", help="that the checkpoint was made from")
    option(group, "also", nargs="+", default=[], metavar="CKPT", help="more checkpoints of it")
    option(group, "text", type=Path, metavar="FILE", help="to measure KL on")
    option(group, "windows", type=positive, default=12, metavar="N", help="of 512 tokens of it (default: 12)")
    option(group, "calibration", type=Path, metavar="FILE", help="for llama.cpp (default: the model writes it)")
    option(group, "gguf", nargs="+", default=TYPES, metavar="TYPE", help=f"default: {' '.join(TYPES)}")


def run(args: argparse.Namespace) -> int:
    import torch

    from samebits.sparse_ops import BadInput
    from samebits.verify.bench import comparison, files, suite

    others = ("only", "sparsity", "bits", "tokens", "peers", "contexts", "models", "batch", "length")
    refuse_unused(args, "--base_model", *others)
    if args.text is None:
        raise BadInput("--base_model needs --text, on which to measure KL")
    if args.device != "cpu":
        raise BadInput("llama.cpp is timed on the cpu only")
    suite.choose_peers(["llama.cpp"], cpu := torch.device("cpu"))
    torch.set_num_threads(args.threads or torch.get_num_threads())
    checkpoints, kinds = [Path(x) for x in (args.subject, *args.also)], list(dict.fromkeys(args.gguf))
    with ExitStack() as stack:
        output, plot = staged_outputs(stack, args.overwrite, args.output, args.plot)
        with status() as say:
            texts = args.text, args.windows, kinds, args.calibration
            entries = comparison.compare(checkpoints, args.base_model, *texts, args.prompt_tokens, args.rounds, say)
        print(suite.describe(machine := suite.machine(cpu)))
        peers = entries[len(checkpoints) :]
        best = max(x.prefill_tokens_per_second for x in peers), max(x.decode_tokens_per_second for x in peers)

        def row(x: comparison.Entry) -> list[str]:
            rates = x.prefill_tokens_per_second, x.decode_tokens_per_second
            ratios = "" if x in peers else " / ".join(f"{a / b:.2f}×" for a, b in zip(rates, best, strict=True))
            figures = f"{x.bytes / 1e6:,.1f}", f"{x.bits:.2f}", f"{x.mean_kl:.3g}", f"{x.top1_agreement:.1%}"
            return [x.runner, x.file, *figures, *(f"{rate:,.1f}" for rate in rates), ratios]

        headers = ["runner", "file", ">MB", ">bits", ">KL", ">top-1", ">prefill/s", ">decode/s", "over its fastest"]
        print_table(headers, map(row, entries))
        if output:
            files.write_rows(output, machine, "models", [asdict(x) for x in entries])
        if plot:
            files.plot_closeness(plot, str(args.base_model), entries)
    return OK
