"""Scoring a model for a command: the table on the terminal, and the files in a folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mrcnn.datasets import Dataset
from mrcnn.outputs.folder import OutputFolder
from mrcnn.workflows.results import ERRORS_FILE, METRICS_FILE, PICTURE_FILES, REPORT_FILE
from mrcnn.workflows.scoring import evaluate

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
