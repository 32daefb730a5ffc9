"""A table of a model's weights, with the suspicious ones flagged."""

from typing import Any

import numpy as np

from mrcnn.drawing.tables import Flagged, display_table

_OVERFLOW = 1000


def display_weight_stats(model: Any) -> None:
    """Show the shape, minimum, maximum and standard deviation of each weight of `model.get_trainable_layers()`.

    Flags a weight that is constant ("dead?"), exceeds 1000 in size ("Overflow?") or holds NaN.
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
