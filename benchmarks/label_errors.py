"""Plant errors in a tenth of a validation set's labels, and count how many of them head the likely label errors.

    python benchmarks/label_errors.py CHECKPOINT DATA [--split val] [--seeds 20]
    python benchmarks/label_errors.py --scenes ../shared/reference

The model runs once, and each seed plants other errors. With N planted, the top of the list is its first N entries, or
all if it is shorter. It exits with 1 unless most of the top are planted ones.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from mrcnn import datasets
from mrcnn.evaluation.analysis import Analysis
from mrcnn.evaluation.collecting import Collected, collect
from mrcnn.evaluation.errors import Verdict
from mrcnn.evaluation.matching import MATCHING_IOU, iou_table
from mrcnn.inference.scoring_model import SCORING, scoring_model

SHARE, MIN_SCORE, SCENE_SEEDS = 0.1, 0.5, range(700_000, 700_200)


def detect_once(arguments: argparse.Namespace) -> Collected:
    if arguments.scenes:
        sys.path.insert(0, str(arguments.scenes))
        import scenes

        from mrcnn.model import MaskRCNN

        plain = MaskRCNN("inference", scenes.configure(scenes.SmallConfig, **SCORING), "logs")
        plain.load_weights(arguments.scenes / "mask_rcnn_scenes.h5")
        model, dataset = plain.as_model(), scenes.Scenes(SCENE_SEEDS)
    else:
        model = scoring_model(arguments.checkpoint, {})
        dataset = datasets.choose_split(datasets.load_splits(arguments.data), arguments.split)
    return collect(dataset, lambda image: model.find([image])[0], model.known_names)


def trial(collected: Collected, faults: tuple[str, ...], seed: int) -> tuple[int, int, int, int]:
    """How many errors were planted, the length of the top, the planted ones in it, and those in the whole list."""
    records, names, with_masks = collected[:3]
    rng, objects = np.random.default_rng(seed), [dict(each) for each in records.objects]
    single = [each for each in objects if not each["iscrowd"]]
    planted = [single[place] for place in rng.choice(len(single), max(round(SHARE * len(single)), 1), replace=False)]
    for number, each in enumerate(planted):
        each["fault"] = faults[number % len(faults)]
        if each["fault"] == "swapped":
            each["category_id"] = int(rng.choice([x for x in range(1, len(names)) if x != each["category_id"]]))
    kept = [each for each in objects if each.get("fault") != "removed"]
    analysis = Analysis(records._replace(objects=kept), names, with_masks, MIN_SCORE)

    def planted_one(verdict: Verdict) -> int | None:
        own = [each for each in planted if each["image_id"] == verdict.matched.image["id"]]
        overlaps = iou_table([verdict.subject], own, "mask" if with_masks else "box", [0] * len(own))[0]
        return id(own[overlaps.argmax()]) if overlaps.max(initial=0) >= MATCHING_IOU else None

    listed = [planted_one(each) for each in analysis.errors if each.label_error]
    top = listed[: len(planted)]
    return len(planted), len(top), len(set(top) - {None}), len(set(listed) - {None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", nargs="?")
    parser.add_argument("data", nargs="?")
    parser.add_argument("--scenes", type=Path, help="the folder of scenes.py and its model, in place of those two")
    parser.add_argument("--split", default="val")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    if bool(arguments.scenes) == bool(arguments.data):
        parser.error("Give a checkpoint and a dataset, or else --scenes.")
    collected = detect_once(arguments)
    untouched = Analysis(*collected[:3], MIN_SCORE)
    doubted = sum(each.label_error is not None for each in untouched.errors)
    f1 = untouched.best_f1.f1 if untouched.best_f1 else 0
    print(f"{len(untouched.images)} images, {untouched.labels} labels, best F1 {f1:.3f}, {doubted} doubted as they are")
    several = [("swapped",), ("removed", "swapped")] if len(collected.class_names) > 2 else []
    shares = []
    for faults in [("removed",), *several]:
        planted, top, hits, anywhere = np.transpose([trial(collected, faults, x) for x in range(arguments.seeds)])
        each = hits / np.maximum(top, 1)
        shares.append(each.mean())
        print(
            f"{' and '.join(faults)}: {planted[0]} planted; {each.mean():.0%} of the top are planted ones "
            f"({each.min():.0%} to {each.max():.0%} over {arguments.seeds} seeds, most in {(each > 0.5).sum()}); "
            f"{anywhere.sum() / planted.sum():.0%} of the planted are listed"
        )
    return int(min(shares) <= 0.5)


if __name__ == "__main__":
    sys.exit(main())
