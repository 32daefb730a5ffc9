"""The progress bar of one epoch."""

import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 30


def format_losses(logs: Mapping[str, float]) -> str:
    """Format the losses to fit on one line: "loss 1.234 rpn_class 0.012 ..."."""
    names = {name: name.replace("mrcnn_", "").replace("val_", "").replace("_loss", "") for name in logs}
    return " ".join(f"{names[name]} {value:.3f}" for name, value in logs.items())


class Progress:
    """Shows the losses so far, images per second, and the share of the time spent waiting for data."""

    def __init__(self, title: str, steps: int, done: int, visible: bool) -> None:
        terminal = sys.stdout.isatty()
        options = {"file": sys.stdout, "miniters": 1, "mininterval": 0.2}
        if not terminal and "ipykernel" not in sys.modules:
            options["mininterval"] = _SECONDS_BETWEEN_LOG_LINES
        layout = "{desc} |{bar:12}| {n}/{total} {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(desc=title, total=steps, initial=done, disable=not visible, bar_format=layout, **options)
        # A terminal cuts a long line off, so there the losses get a line of their own.
        self._losses = tqdm(bar_format="{desc}", disable=not (visible and terminal), leave=False, **options)
        self._started = time.perf_counter()
        self._images = 0
        self._waited = 0.0

    def update(self, logs: Mapping[str, float], images: int, waited: float) -> None:
        """Count a step of `images` images, for which the data came `waited` seconds late."""
        self._images += images
        self._waited += waited
        seconds = time.perf_counter() - self._started
        speed = f"{self._images / seconds:.3g} images/s, data wait {self._waited / seconds:.0%}"
        self._bar.set_postfix_str(f"{speed}, {format_losses(logs)}" if self._losses.disable else speed, refresh=False)
        self._losses.set_description_str(f"  {format_losses(logs)}", refresh=False)
        self._bar.update()
        self._losses.update()

    def close(self) -> None:
        last = None if self._losses.disable else self._losses.desc
        self._losses.close()
        self._bar.close()
        if last:
            print(last)
