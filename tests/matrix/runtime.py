"""`record FOLDER` stores an export and its checkpoint's results; `compare FOLDER` runs the commands on the export.

Only `record` needs TensorFlow. `compare` needs no more than locks/runtime.txt, and so not even pytest.
"""

import csv
import json
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
from PIL import Image

import mrcnn
from mrcnn import datasets
from mrcnn.io.video import video_writer
from tests.clips import Mover, draw

# The command fails if it has imported TensorFlow, wherever that is installed.
COMMAND = """
import sys
from mrcnn.cli import main
status = main()
assert not {"tensorflow", "keras"} & sys.modules.keys()
sys.exit(status)
"""
# Each job has its source, the options of `mrcnn.detect`, and the tables that have to agree.
JOBS = {
    "photo": ("photo.png", {}, ["detections.csv"]),
    "tiles": ("mosaic.png", {"tile": 64, "measure": True, "format": "labelme"}, ["detections.csv", "counts.csv"]),
    "video": ("clip.mp4", {"track": True}, ["tracks.csv", "track_counts.csv"]),
}


def record(folder):
    from tests.support import TRAINED_BY_RECIPE, Data

    photos = [Data().load_image(index) for index in range(3)]
    Image.fromarray(photos[0]).save(folder / "photo.png")
    Image.fromarray(np.hstack(photos)).save(folder / "mosaic.png")
    datasets.write(datasets.Shapes(range(4), 64), folder / "data", "coco-polygons")
    movers = [Mover(1, 8, (250, 60, 60), (14, 16), 0, (2, 0)), Mover(2, 9, (60, 250, 250), (48, 46), 0, (-2, 0))]
    with video_writer(folder / "clip.mp4", 10, (64, 64)) as append:
        for step in range(8):
            append(draw(movers, step, (64, 64))[0], step / 10)

    model = mrcnn.load(TRAINED_BY_RECIPE, DEVICE="cpu", DETECTION_MIN_CONFIDENCE=0.6)
    model.export(folder / "model.onnx")
    for name, (source, options, _) in JOBS.items():
        mrcnn.detect(model, folder / source, folder / name, **options)
    mrcnn.evaluate(model, folder / "data", split="all", out=folder / "scores")


def command(*words):
    return [sys.executable, "-c", COMMAND, *map(str, words)]


def run(*words):
    done = subprocess.run(command(*words), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def files_in(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def rows_of(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def assert_same_table(got, want):
    assert want, "there is nothing to compare"
    for ours, theirs in zip(got, want, strict=True):
        for key, text in theirs.items():
            # A probability within rounding of 0.5 can move a pixel of a mask.
            is_fraction = re.fullmatch(r"\d+\.\d+", text) or key == "area"
            assert np.isclose(float(ours[key]), float(text), 0.02) if is_fraction else ours[key] == text, (ours, theirs)


def compare_detect(folder, out):
    for name, (source, options, tables) in JOBS.items():
        flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
        run("detect", folder / "model.onnx", folder / source, "--out", out / name, "--device", "cpu", *flags)
        assert files_in(out / name) == files_in(folder / name)
        for table in tables:
            assert_same_table(rows_of(out / name / table), rows_of(folder / name / table))


def compare_evaluate(folder, out):
    run("evaluate", folder / "model.onnx", folder / "data", "--split", "all", "--out", out / "scores")
    assert files_in(out / "scores") == files_in(folder / "scores")
    got, want = (json.loads((each / "scores/metrics.json").read_text()) for each in (out, folder))
    for kind in ("box", "mask"):
        assert want[kind]["AP"] > 0.1
        assert abs(got[kind]["AP"] - want[kind]["AP"]) < 0.01, (got[kind], want[kind])
    assert (got["min_score"], got["total_count"]["found"]) == (0.6, want["total_count"]["found"])
    run("compare", *[folder / "model.onnx"] * 2, "--data", folder / "data", "--split", "all")


def compare_serve(folder, _):
    words = command("serve", folder / "model.onnx", "--port", 0)
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            address = next(found[0] for line in server.stdout if (found := re.search(r"http://127\S+", line)))
            client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            health = json.load(client.open(address + "health", timeout=60))
            answer = json.load(client.open(address + "detect?preview=1", (folder / "photo.png").read_bytes(), 60))
        finally:
            server.terminate()
        log = server.communicate(timeout=60)[0]
    assert server.returncode == 0, log
    assert (health["min_score"], len(health["classes"])) == (0.6, 3)
    want = rows_of(folder / "photo/detections.csv")
    assert [each["class"] for each in answer["objects"]] == [row["class"] for row in want]
    scores = [each["score"] for each in answer["objects"]]
    np.testing.assert_allclose(scores, [float(row["score"]) for row in want], atol=1e-3)


def compare(folder):
    with tempfile.TemporaryDirectory() as out:
        for check in (compare_detect, compare_evaluate, compare_serve):
            check(folder, Path(out))
    print("detect, evaluate and serve gave the checkpoint's results")


if __name__ == "__main__":
    {"record": record, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
