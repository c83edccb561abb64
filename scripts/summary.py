"""Prints what a checkpoint comes to, and on request its layers."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from samebits.scripts.cli import option, print_table

if TYPE_CHECKING:
    from samebits.convert.building import LayerReport
    from samebits.convert.summary import Summary


def layers_option(parser: argparse.ArgumentParser) -> None:
    option(parser, "layers", action="store_true", help="also print a row for each layer")


def _each_layer(layers: Sequence["LayerReport"]) -> None:
    from samebits.convert.sources.factor_files import short_name

    def row(x: "LayerReport") -> list[str]:
        inner, error = "dense" if x.k is None else str(x.k), "" if x.error is None else f"{x.error:.3g}"
        return [short_name(x.name), f"{x.m}×{x.n}", inner, f"{x.density:.1%}", str(x.bits or ""), f"{x.bytes:,}", error]

    print_table(["layer", ">shape", ">k", ">density", ">bits", ">bytes", ">error"], map(row, layers))
    print()


def print_layers(layers: Sequence["LayerReport"], each: bool) -> None:
    """A row for each kind of layer."""
    layers = sorted(layers, key=lambda x: ".layers." not in x.name)
    if each:
        _each_layer(layers)
    kinds: dict[str, list[LayerReport]] = defaultdict(list)
    for layer in layers:
        kinds[layer.name.rpartition(".")[2]].append(layer)

    def row(kind: str, some: Sequence["LayerReport"]) -> list[str]:
        size, weights = sum(x.bytes for x in some), sum(x.m * x.n for x in some)
        density = sum(x.density * x.m * x.n for x in some) / weights
        return [kind, str(len(some)), f"{size / 1e6:,.2f}", f"{8 * size / weights:.2f}", f"{density:.1%}"][
            : len(headers)
        ]

    sparse = sum(x.k is not None or x.density < 1 for x in layers)
    headers = ["kind", ">layers", ">MB", ">bits a weight", *[">density"] * (sparse > 0)]
    print_table(headers, (row(*item) for item in kinds.items()))
    if sparse:
        print(f"{sparse} of {len(layers)} layers are sparse")


def print_summary(summary: "Summary", each: bool) -> None:
    print_layers(summary.layers, each)
    print(f"size: {summary.bytes / 1e6:,.1f} MB, {summary.bits:.2f} bits a parameter, {summary.bits / 16:.2f}× float16")
    for note in summary.notes:
        print(f"note: {note}")
    if x := summary.quality:
        print(
            f"against the base model, on {x['tokens']:,} held-out calibration tokens: "
            f"KL {x['mean_kl']:.3g}, top-1 agreement {x['top1_agreement']:.1%}"
        )
    print(f"model hash: {summary.model_hash}")
