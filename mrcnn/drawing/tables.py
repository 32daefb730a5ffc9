"""matterport's `display_table` and `display_weight_stats`, which show HTML in a notebook and text elsewhere."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mrcnn.io.markup import escaped, text_table

_OVERFLOW = 1000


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
    # A notebook has already imported IPython, so IPython need not be installed anywhere else.
    ipython = sys.modules.get("IPython")
    if ipython is None or ipython.get_ipython() is None:
        print(_as_text(rows))
    else:
        # The front end chooses between HTML and text.
        ipython.display.display({"text/html": _as_html(rows), "text/plain": _as_text(rows)}, raw=True)


def _as_html(rows: list[list[object]]) -> str:
    def cell(value: object) -> str:
        if isinstance(value, Flagged):
            return f'<td>{escaped(value.text)} <span style="color:red">{escaped(value.warning)}</span></td>'
        return f"<td>{escaped(str(value))}</td>"

    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f"<table>{body}</table>"


def _as_text(rows: list[list[object]]) -> str:
    return text_table([list(map(str, row)) for row in rows])


def display_weight_stats(model: Any) -> None:
    """Show the shape, minimum, maximum and standard deviation of each weight of `model.get_trainable_layers()`.

    A weight is flagged if it is constant ("dead?"), exceeds 1000 in magnitude ("Overflow?") or holds NaN.
    """
    if not hasattr(model, "get_trainable_layers"):
        raise TypeError(
            f"model: expected a MaskRCNN, received {type(model).__name__}. Pass the model itself, not its keras_model."
        )
    rows: list[list[object]] = [["WEIGHT NAME", "SHAPE", "MIN", "MAX", "STD"]]
    for layer in model.get_trainable_layers():
        is_convolution = any(base.__name__ == "Conv2D" for base in type(layer).__mro__)
        for position, (weight, array) in enumerate(zip(layer.weights, layer.get_weights(), strict=True)):
            # Keras 3 leaves the layer out of a weight's name.
            name = weight.name if "/" in weight.name else f"{layer.name}/{weight.name}"
            values = np.asarray(array, dtype=np.float64)
            with np.errstate(invalid="ignore", over="ignore"):
                low, high, spread = values.min(), values.max(), values.std()
            findings = {
                # A convolution's bias often stays at zero, because batch norm follows it.
                "*** dead?": low == high and not (is_convolution and position == 1),
                "*** Overflow?": max(-low, high) > _OVERFLOW,
                "*** NaN": np.isnan(low),
            }
            warning = " ".join(text for text, found in findings.items() if found)
            label = Flagged(name, warning) if warning else name
            rows.append([label, values.shape, f"{low:+9.4f}", f"{high:+10.4f}", f"{spread:+9.4f}"])
    display_table(rows)
