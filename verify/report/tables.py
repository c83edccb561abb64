"""A verdict as tables, and tables as CSV or xlsx in which text stays text."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...convert.sources.factor_files import short_name
from ..receipts.kinds import hardware_here, software_here
from ..verdict import Verdict

Table = list[list[Any]]  # the first row is the header


def verdict_tables(verdict: Verdict, model: str) -> dict[str, Table]:
    facts = {
        "verdict": "OK" if verdict.ok else "FAILED",
        "model hash": verdict.model_hash,
        "input hash": verdict.input_hash,
    }
    summary: Table = [["item", "value"], *map(list, (facts | {"output hash": verdict.output_hash}).items())]
    summary.append(["prompt", "none: the input is token ids or tensors" if verdict.prompt is None else verdict.prompt])
    summary.append(["model", model])
    if quality := verdict.quality:
        summary += [["mean KL from stock float32", quality.mean_kl], ["top-1 agreement", quality.top1_agreement]]
    if verdict.runtime_error is not None or verdict.runtime_note:
        summary.append(["distance from ONNX Runtime", verdict.runtime_note or verdict.runtime_error])
    summary += [["problem", problem] for problem in verdict.problems]
    summary += [
        [name.replace("_", " "), x if isinstance(x, str) else ", ".join(x) or "none"]
        for name, x in hardware_here().items()
    ]
    summary += [[f"{name} version", x] for name, x in software_here().items()]
    runs: Table = [["runner", "device", "kernel", "hash", "matches", "seconds"]]
    runs += [
        [x.runner, x.device, x.kernel, x.hash, x.hash is not None and x.hash == verdict.output_hash, x.seconds]
        for x in verdict.runs
    ]
    divergences: Table = [["runner", "first module that differs", "difference", "reproducer"]]
    divergences += [
        [x.runner, x.module, str(x.difference or "another hash"), x.reproducer] for x in verdict.divergences
    ]
    layers: Table = [["layer", "m", "n", "k", "density", "bytes", "error"]]
    layers += [[short_name(x.name), x.m, x.n, x.k, x.density, x.bytes, x.error] for x in verdict.layers]
    tables = {"Verdict": summary, "Runs": runs, "Where the runs part": divergences, "Layers": layers}
    return {title: table for title, table in tables.items() if len(table) > 1}


def _as_text(cell: Any) -> Any:
    formula = isinstance(cell, str) and (
        cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    )
    return f"'{cell}" if formula else cell


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8-sig") as stream:
        csv.writer(stream).writerows([_as_text(cell) for cell in row] for row in rows)


def write_flat_csv(path: Path, tables: dict[str, Table]) -> None:
    """One rectangle: a `table` column, and then every table's columns."""
    columns = list(dict.fromkeys(name for table in tables.values() for name in table[0]))
    records = ((title, dict(zip(table[0], row, strict=True))) for title, table in tables.items() for row in table[1:])
    write_csv(path, [["table", *columns], *([title, *map(record.get, columns)] for title, record in records)])


def write_xlsx(path: Path, tables: dict[str, Table]) -> None:
    from xlsxwriter import Workbook

    with Workbook(path, {"strings_to_formulas": False, "strings_to_urls": False, "nan_inf_to_errors": True}) as book:
        for title, table in tables.items():
            sheet = book.add_worksheet(title)
            sheet.write_row(0, 0, table[0], book.add_format({"bold": True}))
            for r, row in enumerate(table[1:], 1):
                for c, cell in enumerate(row):  # plain `write` takes "{=…}" for a formula whatever the options say
                    (sheet.write_string if isinstance(cell, str) else sheet.write)(r, c, cell)
            sheet.autofit()
