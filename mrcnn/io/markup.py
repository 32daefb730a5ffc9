"""Text for HTML and CSV. Every text is escaped, since class and file names come from users' data."""

import base64
import html
from collections.abc import Sequence

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def csv_text(value: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, even in quotes."""
    return f"'{value}" if value.startswith(_FORMULA_STARTS) or value.lstrip().startswith(_FORMULA_STARTS) else value


def cell_text(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _escaped(value: object) -> str:
    # Notebooks typeset what stands between two dollar signs, but not across elements.
    return html.escape(cell_text(value)).replace("$", "<span>$</span>")


def paragraph(text: str) -> str:
    return f"<p>{_escaped(text)}</p>"


def lines(texts: Sequence[str]) -> str:
    """With their indentation."""
    return f'<div style="white-space: pre-wrap">{"<br>".join(map(_escaped, texts))}</div>'


def table(rows: Sequence[Sequence[object]]) -> str:
    """The first row is the heading."""
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = ("".join(f"<{tag}>{_escaped(x)}</{tag}>" for x in row) for tag, row in zip(tags, rows, strict=True))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def picture(encoded: bytes, kind: str) -> str:
    """`encoded` is the content of a file of this `kind`, "png" or "jpeg"."""
    return f'<img style="max-width: 100%" src="data:image/{kind};base64,{base64.b64encode(encoded).decode()}">'
