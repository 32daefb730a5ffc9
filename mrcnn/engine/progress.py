"""The progress bar of one epoch."""

import sys
import time
from collections.abc import Mapping

from tqdm import tqdm

_SECONDS_BETWEEN_LOG_LINES = 30


def format_losses(logs: Mapping[str, float]) -> str:
    """Short enough for one line: "loss 1.234 rpn_class 0.012 ..."."""
    names = {name: name.replace("mrcnn_", "").replace("val_", "").replace("_loss", "") for name in logs}
    return " ".join(f"{names[name]} {value:.3f}" for name, value in logs.items())


class Progress:
    """Shows the losses so far, images per second, and the share of the time spent waiting for data."""

    def __init__(self, title: str, steps: int, done: int, visible: bool) -> None:
        live = sys.stdout.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc=title,
            total=steps,
            initial=done,
            disable=not visible,
            file=sys.stdout,
            mininterval=0.2 if live else _SECONDS_BETWEEN_LOG_LINES,
            miniters=1,
            ncols=0,  # figures only, and never cut to the terminal's width
            bar_format="{desc} {n}/{total} [{elapsed}<{remaining}]{postfix}",
        )
        self._started = time.perf_counter()
        self._images = 0
        self._waited = 0.0

    def update(self, logs: Mapping[str, float], images: int, waited: float) -> None:
        """Count a step of `images` images, for which the data came `waited` seconds late."""
        self._images += images
        self._waited += waited
        seconds = time.perf_counter() - self._started
        speed = f"{self._images / seconds:.3g} images/s, data wait {self._waited / seconds:.0%}"
        self._bar.set_postfix_str(f"{speed}, {format_losses(logs)}", refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
