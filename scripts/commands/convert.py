"""Make a checkpoint from a Llama and its double-sparse factors."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from samebits.scripts.cli import OK, option, overwrite_option, print_table
from samebits.scripts.progress import phases

if TYPE_CHECKING:
    from samebits.convert.building import LayerReport, Progress


def base_model_option(parser: argparse.ArgumentParser) -> None:
    option(parser, "base_model", required=True, metavar="MODEL", help="name or folder: Llama, Mistral, Qwen2 or Qwen3")


def bits_option(parser: argparse.ArgumentParser) -> None:
    option(parser, "bits", type=int, choices=(16, 8), default=16, help="of each weight (default: 16)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    base_model_option(parser)
    option(parser, "tensors_path", metavar="DIR", help="the factors; without them every layer stays dense")
    option(parser, "output", metavar="CKPT", help="the checkpoint folder to write")
    bits_option(parser)
    option(parser, "tensor_type", choices=("legacy", "compressed"), help="the factors' layout (default: detected)")
    option(parser, "save_per_layer", metavar="DIR", help="write a torch.save file for each sparse layer")
    option(parser, "torch_pt_path", metavar="FILE", help="write the whole model as one torch.save file")
    overwrite_option(parser)


def print_layers(reports: Sequence["LayerReport"]) -> None:
    from samebits.convert.sources.factor_files import short_name

    def row(x: "LayerReport") -> list[str]:
        inner, error = "dense" if x.k is None else str(x.k), "" if x.error is None else f"{x.error:.3g}"
        return [short_name(x.name), f"{x.m}×{x.n}", inner, f"{x.density:.1%}", f"{x.bytes:,}", error]

    print_table(["layer", ">shape", ">k", ">density", ">bytes", ">error"], map(row, reports))
    size, weights = sum(x.bytes for x in reports), sum(x.m * x.n for x in reports)
    sparse = sum(x.k is not None for x in reports)
    print(f"{sparse} of {len(reports)} layers are sparse; {size:,} bytes, {size / weights / 2:.2f}× float16")


@contextmanager
def layer_progress(silent: bool = False) -> Iterator[tuple[Callable[[str, float], None], "Progress"]]:
    """Yields callbacks for phases and for converted layers, and at the end prints the table of layers."""
    reports: list[LayerReport] = []
    with phases(silent) as report_phase:

        def report_layer(report: "LayerReport", total: int) -> None:
            reports.append(report)
            report_phase("converting", len(reports) / total)

        yield report_phase, report_layer
    if reports:
        print_layers(reports)


def run(args: argparse.Namespace) -> int:
    from samebits.convert import convert

    with layer_progress() as (_, progress):
        convert(
            args.base_model,
            args.tensors_path,
            args.output,
            bits=args.bits,
            tensor_type=args.tensor_type,
            save_per_layer=args.save_per_layer,
            torch_pt_path=args.torch_pt_path,
            overwrite=args.overwrite,
            progress=progress,
        )
    print("wrote", ", ".join(filter(None, (args.output, args.save_per_layer, args.torch_pt_path))))
    return OK
