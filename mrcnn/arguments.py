"""Checks of the arguments that `train`, `load`, `evaluate` and `check` share."""

import difflib
import os
from collections.abc import Iterable

import numpy as np

from mrcnn.config import SETTING_NAMES

FilePath = str | os.PathLike[str]


def check_setting_names(function: str, names: Iterable[str]) -> None:
    """Raise a TypeError for a keyword that is not one of Config's settings."""
    for name in names:
        if name not in SETTING_NAMES:
            nearest = difflib.get_close_matches(name.upper(), SETTING_NAMES, n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else "Settings are written in capitals."
            raise TypeError(f"{function}() has no argument or setting {name!r}. {hint}")


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1):
            raise ValueError(f"Expected a whole number, 1 or more, for {name}, received {count!r}.")
