"""Tables and plot labels in which a user's text stays text."""

import csv
import io
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from common.console import say
from common.files import replacing


def as_text(value: Any) -> str:
    """A flag's value as a user would type it, on one line."""
    if isinstance(value, list):
        return " ".join(map(as_text, value))
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    cells = [[as_text(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def guarded(text: str) -> str:  # a spreadsheet would run it as a formula
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number(text) else text

    text = io.StringIO()
    csv.writer(text).writerows([guarded(as_text(cell)) for cell in row] for row in (header, *rows))
    with replacing(path) as file:
        file.write(text.getvalue().encode())


def literal(text: str) -> str:
    """For matplotlib, which reads what stands between dollar signs as maths."""
    return as_text(text).replace("$", r"\$")


def save_figure(figure: Any, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"), replacing(path) as file:  # a label's glyph may be missing
        figure.savefig(file, format="png", dpi=110, bbox_inches="tight")
