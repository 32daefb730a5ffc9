"""Scoring a model for a command: the table on the terminal, and the files in a folder.

How a command reports warnings and bad input: in a line, without a traceback.
"""

import os
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mrcnn.datasets import Dataset
from mrcnn.inference.evaluate import evaluate
from mrcnn.io.outputs.folder import OutputFolder
from mrcnn.training.results import ERRORS_FILE, METRICS_FILE, PICTURE_FILES, REPORT_FILE


def run_reporting_errors(job: Callable[[], int], name: str) -> int:
    """Return the exit status of `job`, or of its failure. `name` starts an error's message."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            return job()
        except KeyboardInterrupt:
            return 130
        except (ImportError, OSError, ValueError, RuntimeError, FloatingPointError) as error:
            if os.environ.get("MRCNN_TRACEBACK"):
                raise
            print(f"{name}: {error}\n(MRCNN_TRACEBACK=1 shows where this arose.)", file=sys.stderr)
            return 1


if TYPE_CHECKING:
    from mrcnn.matterport.mask_rcnn import MaskRCNN


def score_and_write(
    model: "MaskRCNN | str",
    data: Dataset | Mapping[str, Dataset],
    out: Path | OutputFolder,
    min_score: float = 0.5,
    **options: Any,
) -> None:
    """Call `mrcnn.evaluate` with these arguments, and print the table and what was written to `out`."""
    print(f"\n{evaluate(model, data, min_score=min_score, out=out, **options)}\n")
    out = out.path if isinstance(out, OutputFolder) else out
    print(f"Wrote {METRICS_FILE}, {ERRORS_FILE}, {', '.join(PICTURE_FILES)} to {out}")
    print(f"Where it is wrong: {Path(out, REPORT_FILE)}")


def write_results(trained: "MaskRCNN", dataset: Dataset, out: Path) -> None:
    """Reopen the last checkpoint as a user would, and score it on `dataset`."""
    if trained.replicas.is_chief:
        checkpoint = trained.checkpoint_for(trained.epoch)
        score_and_write(checkpoint, dataset, out, DEVICE=trained.config.DEVICE)
        print(f"Checkpoint: {checkpoint}")
