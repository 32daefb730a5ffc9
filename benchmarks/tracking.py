"""How well `mrcnn detect --track` counts the objects of generated clips, with a real model.

python benchmarks/tracking.py report [CHECKPOINT] [--clips 8]
python benchmarks/tracking.py rates [CHECKPOINT] [--clips 8]
python benchmarks/tracking.py tune [CHECKPOINT] [--clips 12]

The checkpoint is one for squares, circles and triangles, as from `mrcnn demo`. By default it is the reference model
in ../shared. `tune` searches for the tracker's settings on seeds from 1000, and `report` uses seeds from 0.
`rates` replays the detections of `report` at other frame rates.
"""

import argparse
import csv
import dataclasses
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

import mrcnn
from mrcnn.inference.tracking.motion import MotionModel
from mrcnn.inference.tracking.tracker import Moment, Tracker
from mrcnn.io.video import VideoReader
from mrcnn.startup import start_tensorflow
from mrcnn.structures.boxes import compute_overlaps, extract_bboxes
from mrcnn.structures.patches import Patches

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
from tests.clips import Mover, draw, write_clip  # noqa: E402

SIZE, FRAMES, RATE, PAIRS = (192, 320), 150, 30, 4
KINDS = {"crossings": None, "crossings and a post": (140, 180)}
TUNING_SEED = 1000


def load_model(checkpoint):
    size = {"IMAGE_RESIZE_MODE": "pad64", "IMAGE_MIN_DIM": SIZE[0], "IMAGE_MAX_DIM": SIZE[1], "IMAGE_MIN_SCALE": 0}
    if checkpoint:
        return mrcnn.load(checkpoint, **size)
    start_tensorflow()
    sys.path.insert(0, str(reference := ROOT.parent / "shared/reference"))
    import scenes

    from mrcnn.model import MaskRCNN

    model = MaskRCNN("inference", scenes.configure(scenes.SmallConfig, **size), tempfile.gettempdir())
    model.load_weights(str(reference / "mask_rcnn_scenes.h5"), by_name=True)
    model.class_names = model.inner_model.class_names = ["BG", *scenes.CLASS_NAMES]
    return mrcnn.Model(model)


def movers_of(rng):
    """Pairs on curved paths, which meet at a random place and time, at an angle of 60 degrees or more."""
    movers = []
    for _ in range(PAIRS):
        place, when = rng.uniform(40, np.subtract(SIZE[::-1], 40)), rng.uniform(20, FRAMES - 20)
        for angle in rng.uniform(0, 2 * np.pi) + np.array([0, rng.uniform(np.pi / 3, np.pi)]):
            along = np.array([np.cos(angle), np.sin(angle)])
            looks = int(rng.integers(1, 4)), rng.uniform(12, 20), tuple(rng.integers(130, 256, 3))
            bend = along[::-1] * (1, -1) * rng.uniform(-0.02, 0.02)
            movers.append(Mover(*looks, place + rng.normal(0, 3, 2), when, along * rng.uniform(2, 5), bend))
    return movers


def make_clip(path, seed, post):
    """Write it, and return the objects' classes and each frame's true boxes [objects, 4], zeros where hidden."""
    rng = np.random.default_rng(seed)
    movers, background, frames, boxes = movers_of(rng), tuple(rng.integers(0, 110, 3)), [], []
    for step in range(FRAMES):
        picture, labels = draw(movers, step, SIZE, background, post)
        frames.append((picture + rng.normal(0, 4, picture.shape)).clip(0, 255).astype(np.uint8))
        boxes.append(extract_bboxes(labels[..., None] == np.arange(1, len(movers) + 1)))
    write_clip(path, frames, rate=RATE)
    return [mover.class_id for mover in movers], np.array(boxes)


def score(classes, true_boxes, frames, track_classes):
    """`frames` has each frame's tracked boxes and their ids, and `track_classes` each track's class."""
    shared = np.zeros((len(classes), len(track_classes)), int)  # the frames in which a track is on an object
    for truth, (boxes, ids) in zip(true_boxes, frames, strict=True):
        overlaps = compute_overlaps(truth, boxes)
        for own, found in zip(*linear_sum_assignment(overlaps, maximize=True), strict=True):
            shared[own, ids[found] - 1] += overlaps[own, found] >= 0.5
    best = shared[linear_sum_assignment(shared, maximize=True)]
    in_view, tracked = true_boxes.any(2).sum(), sum(len(ids) for _, ids in frames)
    return {
        "objects": len(classes),
        "counted": len(track_classes),
        "count_error": abs(len(track_classes) - len(classes)),
        "exact": len(track_classes) == len(classes),
        "exact_by_class": Counter(track_classes) == Counter(classes),
        "kept_id": int((shared.max(1, initial=0) >= 0.9 * shared.sum(1).clip(1)).sum()),
        "idf1": 2 * best.sum() / (in_view + tracked),
    }


def rows_of(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def report(model, clips, folder):
    print("| Clips | Objects | Counted | Clips counted exactly | In each class too | Objects with one id | IDF1 |")
    for kind, post in KINDS.items():
        total = Counter()
        for seed in range(clips):
            truth = make_clip(folder / "clip.mp4", seed, post)
            mrcnn.detect(model, folder / "clip.mp4", folder / "out", track=True, pictures=False)
            rows = [row for row in rows_of(folder / "out/detections.csv") if row["track_id"]]
            table = np.array([[int(row[x]) for x in ("frame", "y1", "x1", "y2", "x2", "track_id")] for row in rows])
            frames = [(own[:, 1:5], own[:, 5]) for own in (table[table[:, 0] == step] for step in range(FRAMES))]
            total.update(score(*truth, frames, [int(row["class_id"]) for row in rows_of(folder / "out/tracks.csv")]))
        cells = total["objects"], total["counted"], f"{total['exact']} of {clips}", total["exact_by_class"]
        print(f"| {kind} | {' | '.join(map(str, cells))} | {total['kept_id']} | {total['idf1'] / clips:.3f} |")


def replay(detections, rate=RATE):
    tracker, settled = Tracker(rate=rate), []
    for step, (boxes, *outputs) in enumerate(detections):
        settled += tracker.add(boxes, Moment(step, step / rate), SIZE, boxes, *outputs)
    settled += tracker.finish()
    return [(boxes[ids > 0], ids[ids > 0]) for boxes, ids in settled], [track.class_id for track in tracker.tracks]


def detected_clip(model, folder, seed, post):
    truth = make_clip(folder / "clip.mp4", seed, post)
    found = (model(pixels) for _, pixels in VideoReader(folder / "clip.mp4"))
    return truth, [(x.boxes, x.class_ids, x.scores, Patches.from_dense(x.to_dict()["masks"])) for x in found]


def tuning_clips(model, clips, folder):
    for seed in range(TUNING_SEED, TUNING_SEED + clips):
        yield detected_clip(model, folder, seed, list(KINDS.values())[seed % len(KINDS)])


def report_rates(detected):
    """A lower rate leaves frames out. A higher one repeats them, with each box's sides moved by up to a pixel."""
    print("| Frames a second | Objects | Counted | Clips counted exactly | Objects with one id | IDF1 |")
    for rate in (2, 5, 10, 30, 120):
        total, shown = Counter(), np.arange(FRAMES * rate // RATE) * RATE // rate
        for (classes, true_boxes), detections in detected:
            rng, most = np.random.default_rng(0), int(rate > RATE)
            frames = (detections[step] for step in shown)
            frames = [(boxes + rng.integers(-most, most + 1, boxes.shape), *rest) for boxes, *rest in frames]
            total.update(score(classes, true_boxes[shown], *replay(frames, rate)))
        cells = rate, total["objects"], total["counted"], f"{total['exact']} of {len(detected)}", total["kept_id"]
        print(f"| {' | '.join(map(str, cells))} | {total['idf1'] / len(detected):.3f} |")


def tune(detected):
    """Try each setting smaller and larger in turn, and keep what lowers the miscounts plus the changes of id."""

    def mistakes(settings):
        MotionModel.settings, total, start = settings, Counter(), time.process_time()
        for truth, detections in detected:
            total.update(score(*truth, *replay(detections)))
        wrong = total["count_error"], total["objects"] - total["kept_id"]
        print(f"{wrong[0]} miscounted, {wrong[1]} changed id, {time.process_time() - start:.0f} s: {settings}")
        return sum(wrong)

    best = MotionModel.settings
    fewest = mistakes(best)
    for name, value in dataclasses.asdict(best).items():
        for factor in (0.6, 1.5):
            if (count := mistakes(other := dataclasses.replace(best, **{name: round(value * factor, 4)}))) < fewest:
                best, fewest = other, count
                break
    print("Best:", best)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["report", "rates", "tune"])
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("--clips", type=int, help="of each kind for `report` and `rates`, and in all for `tune`")
    arguments = parser.parse_args()
    model = load_model(arguments.checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.job == "report":
            report(model, arguments.clips or 8, Path(folder))
        elif arguments.job == "rates":
            seeds = range(arguments.clips or 8)
            report_rates([detected_clip(model, Path(folder), seed, post) for post in KINDS.values() for seed in seeds])
        else:
            tune(list(tuning_clips(model, arguments.clips or 12, Path(folder))))


if __name__ == "__main__":
    main()
