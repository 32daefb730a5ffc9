"""What a command leaves behind after scoring a model: metrics, plots, and a picture of detections."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mrcnn.engine.mask_rcnn import MaskRCNN

_PICTURES = 12


def score_and_write(model: "MaskRCNN", dataset: Any, out: Path, min_score: float = 0.5) -> None:
    """Print the table, and write metrics.json, the plots, and detections.png with the detections from `min_score`."""
    import numpy as np

    from mrcnn.drawing import scores, sheets
    from mrcnn.drawing.detections import draw_detections
    from mrcnn.evaluation.report import evaluate_detector
    from mrcnn.files import atomic_path, write_json
    from mrcnn.keypoint_layout import layout_of

    tiles, names = list[Any](), model.class_names or dataset.class_names
    layout = layout_of(model.config, dataset)

    def detect(image: np.ndarray) -> dict[str, np.ndarray]:
        found = model.detect([image])[0]
        if len(tiles) < _PICTURES:
            # The best come first.
            count = int(np.count_nonzero(found["scores"] >= min_score))
            tiles.append(sheets.tile(draw_detections(image, found, names, layout, count)))
        return found

    # Before the long part, in case it cannot be made.
    out.mkdir(parents=True, exist_ok=True)
    result = evaluate_detector(dataset, detect, model.class_names, min_score, layout)
    print(f"\n{result}\n")
    write_json(out / "metrics.json", result.to_dict())
    pictures: dict[str, Any] = {
        "detections.png": sheets.contact_sheet(tiles).save,
        "precision_recall.png": scores.precision_recall_curves(result).savefig,
        "confusion.png": scores.confusion_matrix(result).savefig,
    }
    for name, save in pictures.items():
        with atomic_path(out / name) as path:
            save(path)
    print(f"Wrote metrics.json, {', '.join(pictures)} to {out}")


def write_results(trained: "MaskRCNN", dataset: Any, out: Path) -> None:
    """Reopen the last checkpoint as a user would, and score it on `dataset`."""
    from mrcnn.engine.scoring import open_for_scoring

    if trained.inner_model.parts.replicas.is_chief:
        checkpoint = trained.checkpoint_for(trained.epoch)
        score_and_write(open_for_scoring(checkpoint, DEVICE=trained.config.DEVICE), dataset, out)
        print(f"Checkpoint: {checkpoint}")
