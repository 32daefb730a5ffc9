"""Tables: HTML in a notebook, plain text elsewhere."""

import html
import itertools
import sys
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Flagged:
    """A cell followed by a warning, which a notebook shows in red."""

    text: str
    warning: str

    def __str__(self) -> str:
        return f"{self.text} {self.warning}"


def display_table(table: Iterable[Iterable[object]]) -> None:
    """Show rows of values as a table: HTML in a notebook, aligned text elsewhere. Values are text, never markup."""
    rows = [list(row) for row in table]
    # A running shell has already imported IPython, so there is no need to import it here, or to have it.
    ipython = sys.modules.get("IPython")
    if ipython is None or ipython.get_ipython() is None:
        print(_as_text(rows))
    else:
        # The front end takes the form that it can show.
        ipython.display.display({"text/html": _as_html(rows), "text/plain": _as_text(rows)}, raw=True)


def _as_html(rows: list[list[object]]) -> str:
    def escape(value: object) -> str:
        # Notebooks typeset what lies between two dollar signs of one text node.
        return html.escape(str(value)).replace("$", "<span>$</span>")

    def cell(value: object) -> str:
        if isinstance(value, Flagged):
            return f'<td>{escape(value.text)} <span style="color:red">{escape(value.warning)}</span></td>'
        return f"<td>{escape(value)}</td>"

    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f"<table>{body}</table>"


def _width(text: str) -> int:
    """Return how many terminal columns `text` takes."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text if not unicodedata.combining(c))


def _as_text(rows: list[list[object]]) -> str:
    cells = [[" ".join(str(value).splitlines()) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in itertools.zip_longest(*cells, fillvalue="")]
    return "\n".join(
        "  ".join(text + " " * (width - _width(text)) for text, width in zip(row, widths, strict=False)).rstrip()
        for row in cells
    )
