import json
import re

import numpy as np
import pytest
from PIL import Image

from mrcnn import utils
from mrcnn.cli import main
from mrcnn.weights.h5 import read_h5
from tests.support import Data, finish, run_python, start_python, tiny_config


def write_via(folder):
    """The boxes of some shapes, as VIA 2 exports them."""
    for split, ids in (("train", range(5)), ("val", range(5, 7))):
        (folder / split).mkdir(parents=True)
        entries = {}
        for index in ids:
            Image.fromarray(Data().load_image(index)).save(folder / split / f"{index}.png")
            regions = [
                {
                    "shape_attributes": {"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1},
                    "region_attributes": {"kind": "wide" if x2 - x1 > 20 else "narrow"},
                }
                for y1, x1, y2, x2 in utils.extract_bboxes(Data().load_mask(index)[0]).tolist()
            ]
            entries[str(index)] = {"filename": f"{index}.png", "size": -1, "regions": regions}
        (folder / split / "via.json").write_text(json.dumps(entries))
    return folder


def results_in(folder):
    assert np.asarray(Image.open(folder / "detections.png")).std() > 10
    return json.loads((folder / "metrics.json").read_text())


def test_train_takes_classes_from_the_data_and_the_network_from_the_weights(tmp_path, capsys):
    from mrcnn.model import MaskRCNN

    MaskRCNN("inference", tiny_config(), None).keras_model.save_weights(tmp_path / "start.h5")
    arguments = ["--weights", tmp_path / "start.h5", "--size", 64, "--epochs", 2, "--out", tmp_path / "out"]
    assert main(["train", *map(str, [write_via(tmp_path / "data"), *arguments])]) == 0
    stored = read_h5(max((tmp_path / "out").glob("*/mask_rcnn*")))
    assert (stored.class_names, stored.backbone) == (["BG", "narrow", "wide"], "tiny")
    assert stored.config["STEPS_PER_EPOCH"] == 3
    assert {"AP", "AP50", "AP75"} <= results_in(tmp_path / "out")["mask"].keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "--weights", "a.h5"], "nowhere"),
        (["{data}", "--weights", "missing.h5"], "missing.h5"),
    ],
)
def test_bad_input_gives_one_message_and_no_traceback(tmp_path, capsys, arguments, message):
    data = write_via(tmp_path / "data")
    assert main(["train", *(part.format(data=data) for part in arguments)]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert "Traceback" not in error


def test_a_size_that_the_pyramid_cannot_take_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["train", "data", "--weights", "a.h5", "--size", "500"])
    assert "multiple of 64" in capsys.readouterr().err


@pytest.mark.slow
def test_the_demo_learns_on_two_replicas(tmp_path):
    run_python("-m", "mrcnn", "demo", "--replicas", 2, "--out", tmp_path)
    assert results_in(tmp_path)["mask"]["AP50"] >= 0.85
    assert len(list(tmp_path.glob("demo*/mask_rcnn_demo_*.h5"))) == 1


@pytest.mark.slow
def test_doctor_compares_and_times_replicas():
    output = run_python("-m", "mrcnn", "doctor", "--device", "cpu", "--steps", 2)
    assert f"NumPy {np.__version__}" in output
    assert re.search(r"1 against 2 replicas on the CPU: .* OK\n", output)
    assert re.search(r"2 replica\(s\): [\d.]+ images/s", output)


@pytest.mark.slow
def test_doctor_fails_when_gradients_are_not_summed():
    broken = "import mrcnn.engine.step as step; step.sum_over_replicas = lambda x: x; import mrcnn.__main__"
    code, output = finish(start_python("-c", broken, "doctor", "--device", "cpu", "--steps", 1))
    assert code == 1
    assert "FAILED" in output
