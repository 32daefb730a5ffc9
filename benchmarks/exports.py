"""What pruning, ONNX and int8 do to the mask AP and the counts of models that benchmarks/accuracy.py has trained.

    python benchmarks/exports.py runs/accuracy/report-size384-epochs8/*/NAME/seed0

Each run's last checkpoint is scored on that benchmark's images, in its way. The exports are left in the run's folder.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import accuracy_scores

import mrcnn
from mrcnn.config import PRUNING_NAMES
from mrcnn.inference.scoring_model import SCORING


def mask_ap(model: Path, scored: Path, **settings: object) -> float:
    with tempfile.TemporaryDirectory() as out:
        mrcnn.detect(mrcnn.load(model, **SCORING, **settings), scored, out=out, pictures=False)
        return accuracy_scores.score(scored / "annotations.json", Path(out, "detections.json"))["AP"]


def counts(model: Path, scored: Path) -> list[int]:
    return [len(found) for found in mrcnn.load(model).stream(scored)]


def row_for(run: Path) -> list[str]:
    name, part = run.parts[-3], run.parts[-4].partition("-")[0]
    data = run.parents[3] / "sets" / name / f"{part}-validation1"
    checkpoint, scored = max(run.glob("run/*/mask_rcnn_*.h5")), data / "scored"
    in_float, in_int8 = run / "float32.onnx", run / "int8.onnx"
    if not in_float.exists():
        mrcnn.load(checkpoint).export(in_float)
    if not in_int8.exists():
        mrcnn.quantise(checkpoint, data / "labelled", in_int8)
    unpruned = mask_ap(checkpoint, scored, **dict.fromkeys(PRUNING_NAMES, 0))
    aps = [unpruned, *(mask_ap(model, scored) for model in (checkpoint, in_float, in_int8))]
    expected, *others = (counts(model, scored) for model in (checkpoint, in_float, in_int8))
    same = [f"{sum(a == b for a, b in zip(expected, own, strict=True))} of {len(own)}" for own in others]
    return [name, *(f"{ap:.4f}" for ap in aps), *same]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=lambda text: Path(text).absolute())
    runs = parser.parse_args().runs
    print("| Set | Not pruned | Checkpoint | ONNX | int8 | Images with the checkpoint's count: ONNX | int8 |")
    print("|---" * 7 + "|")
    for run in runs:
        with contextlib.redirect_stdout(io.StringIO()):
            row = row_for(run)
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
