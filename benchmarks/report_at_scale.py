"""Time and memory of the error report on many images, its size, and how quickly it answers in a browser.

    python benchmarks/report_at_scale.py [--images 5000] [--classes 80] [--out DIR]
    python benchmarks/report_at_scale.py --open report.html

A stand-in detector makes every kind of error on generated images of 640 x 480 pixels, with 7 labels and about 25
detections each. It needs Playwright, and Chromium or Chrome on PATH.
"""

import argparse
import contextlib
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from mrcnn.datasets import Dataset
from mrcnn.evaluation.analysis import Analysis
from mrcnn.evaluation.collecting import collect
from mrcnn.evaluation.html_report.page import write_errors, write_report
from mrcnn.evaluation.scoring import evaluation_of
from mrcnn.structures.patches import Patches

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.browser import browser_page

SIZE, LABELS, STRAYS = (480, 640), 7, 16
NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
CHANGES = [
    ("#score", "value", 0.6),
    ("#score", "value", 0),
    ("#kinds input", "checked", False),
    ("#search", "value", "00"),
    ("#class", "value", 1),
]
SET_CONTROL = """([selector, property, value]) => {
    const control = document.querySelector(selector);
    control[property] = value;
    control.dispatchEvent(new Event("input", { bubbles: true }));
}"""


def random_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    corners = rng.integers(20, np.subtract(SIZE, 140), (count, 2))
    return np.hstack([corners, corners + rng.integers(30, 100, (count, 2))])


def discs(boxes: np.ndarray) -> Patches:
    shapes = (cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (x2 - x1, y2 - y1)) for y1, x1, y2, x2 in boxes.tolist())
    return Patches(SIZE, boxes, [shape > 0 for shape in shapes])


class Discs(Dataset):
    def __init__(self, images: int, classes: int) -> None:
        super().__init__()
        for class_id in range(1, classes + 1):
            self.add_class("discs", class_id, f"class {class_id}")
        for number in range(images):
            self.add_image("discs", f"{number:012}.jpg", None)
        self.prepare()
        self.rng = np.random.default_rng(0)
        # About as hard to compress as a photo.
        self.texture = cv2.resize(self.rng.integers(0, 256, (90, 120, 3), np.uint8), SIZE[::-1])

    def load_image(self, image_id: int) -> np.ndarray:
        return self.texture

    def load_mask(self, image_id: int) -> tuple[np.ndarray, np.ndarray]:
        self.boxes, self.ids = random_boxes(self.rng, LABELS), self.rng.integers(1, self.num_classes, LABELS)
        return discs(self.boxes).dense(), self.ids

    def detect(self, _: np.ndarray) -> dict[str, object]:
        """On the image whose labels were loaded last."""
        rng, seen = self.rng, self.rng.integers(0, LABELS, LABELS + 2)
        boxes = np.vstack(
            [self.boxes[seen] + np.tile(rng.integers(-12, 13, (len(seen), 2)), 2), random_boxes(rng, STRAYS)]
        )
        ids = rng.integers(1, self.num_classes, len(boxes))
        ids[: len(seen)] = np.where(rng.random(len(seen)) < 0.85, self.ids[seen], ids[: len(seen)])
        scores = np.r_[rng.beta(4, 1.5, len(seen)), rng.beta(1, 5, STRAYS)].clip(0.05)
        return {"rois": boxes, "class_ids": ids, "scores": scores, "masks": discs(boxes)}


def measure(images: int, classes: int, out: Path) -> None:
    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    dataset = Discs(images, classes)
    collected = collect(dataset, dataset.detect)
    started, before = time.process_time(), peak()
    analysis = Analysis(*collected[:3], 0.5)
    analysed, after = time.process_time(), peak()
    result = evaluation_of(collected, 0.5, analysis)
    scored, with_coco = time.process_time(), peak()
    write_errors(out / "errors.csv", result.errors)
    write_report(out / "report.html", "A stand-in", result, analysis, dataset.load_image)
    print(f"{images} images, {len(collected.records.detections)} detections, {len(result.errors)} errors from 0.5")
    print(f"processor time: analysis {analysed - started:.1f} s, COCO's metrics {scored - analysed:.1f} s, ", end="")
    print(f"writing {time.process_time() - scored:.1f} s")
    print(f"peak memory after each: {after:.0f}, {with_coco:.0f} and {peak():.0f} MiB, from {before:.0f}")


def time_in_browser(report: Path) -> None:
    """Print the wait for each action, and the processor time of all the browser's processes, which load moves less."""
    print(f"{report.name}: {report.stat().st_size / 1e6:.1f} MB")
    with browser_page() as page:
        session = page.context.browser.new_browser_cdp_session()

        def clocks() -> np.ndarray:
            processes = session.send("SystemInfo.getProcessInfo")["processInfo"]
            return np.array([time.perf_counter(), sum(each["cpuTime"] for each in processes)])

        @contextlib.contextmanager
        def timed(action: str) -> Iterator[None]:
            page.wait_for_timeout(2000)  # The browser finishes its earlier work.
            before = clocks()
            yield
            page.evaluate(NEXT_FRAME)
            waited, worked = clocks() - before
            print(f"{action}: {waited:.2f} s, with {worked:.2f} s of processor time")

        with timed("opening"):
            page.goto(report.resolve().as_uri())
        print(f"{page.locator('*').count()} elements")
        for change in CHANGES:
            with timed(f"{change[0]} = {change[2]}"):
                page.evaluate(SET_CONTROL, change)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--out", type=Path, help="keep the report here")
    parser.add_argument("--open", type=Path, help="only time this report in the browser")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        if not arguments.open:
            measure(arguments.images, arguments.classes, folder)
        time_in_browser(arguments.open or folder / "report.html")
