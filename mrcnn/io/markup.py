"""Values as plain text, CSV and HTML. CSV and HTML are escaped, since class and file names come from users' data."""

import base64
import html
import itertools
from collections.abc import Sequence

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def csv_text(value: str) -> str:
    """Prefix an apostrophe to text that begins like a formula, which a spreadsheet would run even in quotes."""
    return f"'{value}" if value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS) else value


def cell_text(value: object) -> str:
    """Format a table's cell. A float has three decimals, and None is a dash."""
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def text_table(rows: Sequence[Sequence[object]]) -> str:
    """Align the rows in columns. The first row is the header, and columns without text below it are right-aligned."""
    from tabulate import tabulate  # Imported late, since detection prints no table.

    columns = itertools.zip_longest(*rows)
    sides = ["left" if any(isinstance(x, str) for x in column[1:] or column) else "right" for column in columns]
    cells = [[" ".join(cell_text(value).splitlines()) for value in row] for row in rows]
    # tabulate must not parse the cells, or a class named "007" would be shown as 7.
    return tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True) if sides else ""


def escaped(value: object) -> str:
    """Format a value as `cell_text` does, and escape it for HTML."""
    # Notebooks typeset what stands between two dollar signs, but not across elements.
    return html.escape(cell_text(value)).replace("$", "<span>$</span>")


def paragraph(text: str) -> str:
    return f"<p>{escaped(text)}</p>"


def lines(texts: Sequence[str]) -> str:
    """Return HTML that shows each text on its own line, and keeps its indentation."""
    return f'<div style="white-space: pre-wrap">{"<br>".join(map(escaped, texts))}</div>'


def table(rows: Sequence[Sequence[object]]) -> str:
    """Return an HTML table. The first row is the header."""
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = ("".join(f"<{tag}>{escaped(x)}</{tag}>" for x in row) for tag, row in zip(tags, rows, strict=True))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def picture(encoded: bytes, kind: str) -> str:
    """Return an <img> that embeds `encoded`, the bytes of a file whose `kind` is "png" or "jpeg"."""
    return f'<img style="max-width: 100%" src="data:image/{kind};base64,{base64.b64encode(encoded).decode()}">'
