"""Write datasets in every format, read them back, and compare each object's mask with the one that was written.

    python benchmarks/round_trip.py balloon nucleus coco_small results/detections.json

It exits with 1 if a mean IoU is under 0.95, or if an object in one piece, whose box is over 20 pixels on its longer
side, is under 0.9. A label image cannot hold an overlap, so for `labels` a second line has the objects that overlap
no other, and that line is judged. Crowds are not counted.

With `--tools PYTHON`, the files are read by the tools' own packages in that environment; see tool_readers.py. Some
of those draw polygons half a pixel wider than their editors show them, so only lost or changed objects fail then.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle
from skimage import measure

from mrcnn import datasets
from mrcnn.datasets.regions import at_full_size
from mrcnn.datasets.writers import WRITTEN_FORMATS
from mrcnn.structures.patches import run_lengths

LEAST_MEAN, LEAST_SINGLE, SMALL = 0.95, 0.9, 20
LEAST_MEAN_IN_TOOLS = 0.8


class Mask(NamedTuple):
    label: str
    runs: dict
    large_and_whole: bool = False


def masks_of(splits: dict[str, datasets.Dataset]) -> Iterator[tuple[str, list[Mask]]]:
    """Each image's file name and objects."""
    for dataset in splits.values():
        for image_id, info in enumerate(dataset.image_info):
            regions, class_ids = dataset.load_regions(image_id)
            masks = []
            for class_id, (top, left, piece) in zip(class_ids, at_full_size(regions).placed(), strict=True):
                if class_id > 0 and piece.size:
                    judged = max(piece.shape) > SMALL and measure.label(piece, connectivity=2).max() == 1
                    masks.append(
                        Mask(dataset.class_names[class_id], run_lengths(regions.size, top, left, piece), judged)
                    )
            yield Path(info["path"]).name, masks


def read_by_tool(python: str, format: str, folder: Path) -> dict[str, list[Mask]]:
    result = folder.with_suffix(".json")
    subprocess.run([python, Path(__file__).with_name("tool_readers.py"), format, folder, result], check=True)
    return {name: [Mask(*each) for each in own] for name, own in json.loads(result.read_text()).items()}


def overlaps(first: list[Mask], second: list[Mask]) -> np.ndarray:
    found = rle.iou([x.runs for x in first], [x.runs for x in second], [0] * len(second))
    return np.reshape(found, (len(first), len(second)))


def ious(written: list[Mask], read: list[Mask]) -> np.ndarray:
    """For each written object, with its own counterpart of the same class. 0 if it has none."""
    from scipy.optimize import linear_sum_assignment

    table = overlaps(written, read)
    table *= np.reshape([a.label == b.label for a in written for b in read], table.shape)
    rows, columns = linear_sum_assignment(table, maximize=True)
    result = np.zeros(len(written))
    result[rows] = table[rows, columns]
    return result


def report(title: str, values: np.ndarray, judged: np.ndarray, vertices: list[int]) -> bool:
    mean, under = values.mean(), int((values[judged] < LEAST_SINGLE).sum())
    counts = f"{np.median(vertices):.0f} / {np.percentile(vertices, 95):.0f} / {max(vertices)}" if vertices else "-"
    print(
        f"{title:24}{len(values):8}{mean:10.4f}{judged.sum():8}{values[judged].min(initial=1):8.3f}{under:11}  {counts}"
    )
    return mean >= LEAST_MEAN and not under


def check(data: Path, formats: list[str], tools: str | None) -> bool:
    splits, verdicts = datasets.load_splits(data, warn=False), []
    truth = [masks for _, masks in masks_of(splits)]
    judged = np.array([mask.large_and_whole for masks in truth for mask in masks])
    print(f"\n{data}\n{'':24} objects  mean IoU   large   least  under 0.9  vertices: median / 95% / most")
    for format in formats:
        with tempfile.TemporaryDirectory() as scratch:
            written = datasets.write(splits, out := Path(scratch, "out"), format)
            read = read_by_tool(tools, format, out) if tools else dict(masks_of(datasets.load_splits(out, warn=False)))
        pairs = [(masks, read[file.name]) for masks, file in zip(truth, written.files, strict=True)]
        values = np.concatenate([ious(*pair) for pair in pairs])
        holds = report(format, values, judged, written.vertex_counts)
        if format == "labels":
            apart = np.concatenate([np.count_nonzero(overlaps(masks, masks), axis=1) == 1 for masks in truth])
            holds = report("labels, without overlap", values := values[apart], judged[apart], [])
        if tools:
            holds = values.min() > 0 and values.mean() >= LEAST_MEAN_IN_TOOLS
        verdicts.append(holds and all(len(found) <= len(masks) for masks, found in pairs))
    return all(verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--formats", nargs="+", choices=WRITTEN_FORMATS, default=list(WRITTEN_FORMATS))
    parser.add_argument("--tools", metavar="PYTHON")
    arguments = parser.parse_args()
    verdicts = [check(data, arguments.formats, arguments.tools) for data in arguments.data]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
