"""What the commands and the samples print: errors in one line, and a model's scores."""

import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from mrcnn.datasets import Dataset

if TYPE_CHECKING:
    from mrcnn.evaluation.result import Evaluation
    from mrcnn.matterport.mask_rcnn import MaskRCNN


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


def print_scores(result: "Evaluation", out: Path) -> None:
    """Print the table of scores, and name the files that `mrcnn.evaluate` wrote to `out`."""
    # Evaluation imports Matplotlib, and every command imports this module.
    from mrcnn.evaluation.scoring import ERRORS_FILE, METRICS_FILE, PICTURE_FILES, REPORT_FILE

    print(f"\n{result}\n")
    print(f"Wrote {METRICS_FILE}, {ERRORS_FILE}, {', '.join(PICTURE_FILES)} to {out}")
    print(f"Where it is wrong: {Path(out, REPORT_FILE)}")


def write_results(trained: "MaskRCNN", dataset: Dataset, out: Path) -> None:
    """Reopen the last checkpoint as a user would, and score it on `dataset`."""
    from mrcnn.inference.evaluate import evaluate

    if trained.replicas.is_chief:
        checkpoint = trained.checkpoint_for(trained.epoch)
        print_scores(evaluate(checkpoint, dataset, out=out, DEVICE=trained.config.DEVICE), out)
        print(f"Checkpoint: {checkpoint}")
