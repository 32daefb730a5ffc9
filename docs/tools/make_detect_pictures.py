"""Make the pictures of docs/measuring.md and docs/video.md.

python docs/tools/make_detect_pictures.py COINS_CHECKPOINT [SHAPES_CHECKPOINT]

The first is the model that make_pictures.py trains, and the second is as for benchmarks/tracking.py. The photo is
scikit-image's `coins`, and the clip is generated.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from skimage import data

import mrcnn
from mrcnn.io.video import VideoReader

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))
from benchmarks.tracking import load_model  # noqa: E402
from tests.clips import Mover, draw, write_clip  # noqa: E402

PICTURES = ROOT / "docs/pictures"


def measuring(checkpoint: str) -> None:
    # The photo is doubled in size, as the crops were in training.
    photo = Image.fromarray(data.coins()).resize((768, 606), Image.Resampling.LANCZOS)
    found = mrcnn.load(checkpoint, IMAGE_MIN_DIM=768, IMAGE_MAX_DIM=768, DETECTION_MIN_CONFIDENCE=0.9)(photo)
    measured, figure = found.measure(), Figure((9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    labels = np.ma.masked_equal(found.label_image(), 0)
    left.imshow(photo, cmap="gray")
    left.imshow(labels % 20, cmap="tab20", vmin=0, vmax=19, alpha=0.6, interpolation="nearest")
    left.set_axis_off()
    right.scatter(measured["area"], measured["mean_intensity_1"], s=12)
    right.set(xlabel="area", ylabel="mean_intensity_1")
    for row in range(len(found)):
        left.text(measured["centroid_x"][row], measured["centroid_y"][row], row + 1, ha="center", va="center")
        right.annotate(row + 1, (measured["area"][row], measured["mean_intensity_1"][row]), fontsize=8)
    figure.savefig(PICTURES / "measuring.jpg", dpi=100, pil_kwargs={"quality": 82})


def tracking(checkpoint: str | None, folder: Path) -> None:
    movers = [
        Mover(2, 18, (240, 200, 140), (96, 90), 14, (4, 1.5)),
        Mover(1, 16, (150, 220, 250), (100, 100), 14, (-4, 2)),
        Mover(3, 18, (200, 250, 170), (120, 165), 14, (1.5, 0)),
    ]
    clip = write_clip(folder / "clip.mp4", [draw(movers, step, (192, 192))[0] for step in range(29)])
    mrcnn.detect(load_model(checkpoint), clip, folder, track=True)
    frames = [pixels for _, pixels in VideoReader(folder / "drawn/clip_detected.mp4")]
    strip = np.hstack([np.pad(frames[n], [(0, 0), (2, 2), (0, 0)], constant_values=255) for n in (0, 9, 19, 28)])
    Image.fromarray(strip).save(PICTURES / "tracking.jpg", quality=92, subsampling=0)


if __name__ == "__main__":
    measuring(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        tracking(sys.argv[2] if len(sys.argv) > 2 else None, Path(scratch))
