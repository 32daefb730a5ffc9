"""How much padding "fit" mode adds to batches of 16 at 800/1333, and on how many shapes. Takes a COCO folder."""

import argparse
import contextlib
from pathlib import Path

from mrcnn import datasets
from mrcnn.config import Config
from mrcnn.loader.example import ExampleSource
from mrcnn.loader.loader import Loader
from mrcnn.loader.workers import WorkerPool
from mrcnn.structures.image_meta import META_COLUMNS


def padding_and_shapes(
    folder: str | Path,
    conventions: str = "matterport",
    batch_size: int = 16,
    dims: tuple[int, int] = (800, 1333),
    batches: int = 50,
) -> tuple[float, int]:
    """The pixels of the training set's batches over those of the resized images alone, and the number of shapes."""
    dataset, config = datasets.load_splits(folder, warn=False)["train"], Config()
    config.NUM_CLASSES, config.CONVENTIONS, config.IMAGE_RESIZE_MODE = dataset.num_classes, conventions, "fit"
    config.IMAGE_MIN_DIM, config.IMAGE_MAX_DIM = dims
    source = ExampleSource(dataset, config, 0, batch_size=batch_size)
    padded, own, shapes = 0, 0.0, set()
    with contextlib.closing(WorkerPool([source], 2, config)) as pool:
        loader = Loader(source, pool, batch_size)
        for _ in range(batches):
            batch = loader.next_batch()
            # Earlier versions, which this measures too, return a list of padded examples.
            examples, canvas = (
                (batch, batch[0].image.shape[:2]) if isinstance(batch, list) else (batch.examples, batch.canvas)
            )
            shapes.add(canvas)
            padded += len(examples) * canvas[0] * canvas[1]
            for y1, x1, y2, x2 in (example.meta[META_COLUMNS["window"]] for example in examples):
                own += float((y2 - y1) * (x2 - x1))
    return padded / own, len(shapes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--conventions", choices=["matterport", "torchvision"], default="matterport")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--dims", type=int, nargs=2, default=[800, 1333], metavar=("MIN", "MAX"))
    parser.add_argument("--batches", type=int, default=50)
    given = parser.parse_args()
    ratio, count = padding_and_shapes(given.data, given.conventions, given.batch_size, tuple(given.dims), given.batches)
    print(f"{ratio:.3f} times the images' own pixels, on {count} shapes")
