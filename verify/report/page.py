"""A verdict as one HTML page that loads nothing and runs nothing."""

import base64
import io
from html import escape
from pathlib import Path
from typing import Any

from ..verdict import Verdict
from . import plots
from .tables import Table, verdict_tables, write_flat_csv, write_xlsx

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>samebits verification</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c }
h1 { padding: .6rem 1rem; border-radius: .4rem; font-size: 1.4rem; color: white }
h1.ok { background: #1a7f37 } h1.failed { background: #b3261e }
table { border-collapse: collapse }
th, td { text-align: left; vertical-align: top; padding: .25rem .9rem .25rem 0; border-bottom: 1px solid #ddd }
td { white-space: pre-wrap; overflow-wrap: break-word; max-width: 60rem }
td.hash { font: 12px/1.8 ui-monospace, monospace; overflow-wrap: anywhere }
td.no { color: #b3261e; font-weight: bold }
img { max-width: 100% }
</style>
"""


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "<td>yes</td>" if value else '<td class="no">no</td>'
    text = "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
    return f'<td class="hash">{text}</td>' if len(text) == 64 and text.isalnum() else f"<td>{escape(text)}</td>"


def _table(table: Table) -> str:
    header = "".join(f"<th>{escape(name)}</th>" for name in table[0])
    rows = "\n".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in table[1:])
    return f"<table><tr>{header}</tr>\n{rows}</table>"


def _plot(verdict: Verdict, measure: str) -> str:
    if (figure := plots.by_block(verdict.layers, measure)) is None:
        return f"<p>This checkpoint records no {measure} by layer.</p>"
    figure.savefig(image := io.BytesIO(), format="svg")
    return (
        f'<img alt="{measure} by layer" src="data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}">'
    )


def page(verdict: Verdict, model: str) -> str:
    headline = f"OK: all {len(verdict.runs)} runs gave the same bytes" if verdict.ok else "FAILED"
    parts = [HEAD, f'<h1 class="{"ok" if verdict.ok else "failed"}">{headline}</h1>']
    for title, table in verdict_tables(verdict, model).items():
        parts.append(f"<h2>{title}</h2>")
        if title == "Layers":
            parts += [_plot(verdict, "density"), _plot(verdict, "error")]
            parts.append(f"<details><summary>All {len(table) - 1} layers</summary>{_table(table)}</details>")
        else:
            parts.append(_table(table))
    return "\n".join(parts) + "\n</html>\n"


def write_report(path: Path, verdict: Verdict, model: str) -> None:
    """In the form that the suffix names."""
    if path.suffix == ".html":
        path.write_text(page(verdict, model), encoding="utf-8", errors="backslashreplace")
    else:
        {".csv": write_flat_csv, ".xlsx": write_xlsx}[path.suffix](path, verdict_tables(verdict, model))
