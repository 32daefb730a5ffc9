"""What a training command leaves behind: scores on the validation set, and a picture of detections."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mrcnn.engine.mask_rcnn import MaskRCNN

_PICTURES, _COLUMNS, _TILE = 12, 4, 480
# Scoring needs the unsure detections too; the picture shows those that the model believes.
SCORING: dict[str, Any] = {"DETECTION_MIN_CONFIDENCE": 0.05, "DETECTION_CLASSES": "every"}
DRAWN_FROM = 0.5


def write_results(trained: "MaskRCNN", dataset: Any, out: Path) -> None:
    """Reopen the last checkpoint as a user would, score it on `dataset`, and write metrics.json and detections.png."""
    import numpy as np
    from PIL import Image, ImageOps

    from mrcnn.drawing.overlay import draw_instances
    from mrcnn.evaluation.coco import coco_metrics
    from mrcnn.files import atomic_path

    if not trained.inner_model.parts.replicas.is_chief:
        return
    checkpoint = trained.checkpoint_for(trained.epoch)
    model = trained.from_checkpoint(checkpoint, DEVICE=trained.config.DEVICE, **SCORING)
    tiles: list[Image.Image] = []

    def detect(image: np.ndarray) -> dict[str, np.ndarray]:
        found = model.detect([image])[0]
        if len(tiles) < _PICTURES:
            sure = found["scores"] >= DRAWN_FROM
            boxes, class_ids, scores = (found[key][sure] for key in ("rois", "class_ids", "scores"))
            drawn = draw_instances(image, boxes, found["masks"][..., sure], class_ids, dataset.class_names, scores)
            tiles.append(ImageOps.pad(Image.fromarray(drawn), (_TILE, _TILE), color="white"))
        return found

    metrics = coco_metrics(dataset, detect)
    sheet = Image.new("RGB", (_TILE * min(len(tiles), _COLUMNS), _TILE * -(-len(tiles) // _COLUMNS)), "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % _COLUMNS * _TILE, index // _COLUMNS * _TILE))
    with atomic_path(out / "detections.png") as path:
        sheet.save(path)
    with atomic_path(out / "metrics.json") as path:
        path.write_text(json.dumps(metrics, indent=2) + "\n")

    print(f"\nOn {len(dataset.image_ids)} validation images:")
    for kind, scores in metrics.items():
        print(f"  {kind:5}", *(f"{name} {scores[name] or 0:.3f} " for name in ("AP", "AP50", "AP75")))
    print(f"Checkpoint: {checkpoint}\nDetections: {out / 'detections.png'}\nMetrics:    {out / 'metrics.json'}")
