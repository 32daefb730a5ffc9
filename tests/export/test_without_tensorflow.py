"""What works, and what says how to fix it, where only the packages of locks/runtime.txt can be imported."""

import json
import re
from importlib import metadata

import pytest

from mrcnn import datasets
from tests.matrix import runtime
from tests.support import ROOT, TRAINED, finish, start_python

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys({missing}))
{code}
"""
MAIN = "from mrcnn.cli import main; sys.exit(main())"


@pytest.fixture(scope="module")
def missing():
    """The modules of the installed packages that the lock file leaves out."""
    locked = {*re.findall(r"(?m)^([\w-]+)==", (ROOT / "locks/runtime.txt").read_text()), "mask-rcnn"}
    owners = metadata.packages_distributions().items()
    found = [x for x, names in owners if locked.isdisjoint(name.lower().replace("_", "-") for name in names)]
    assert {"tensorflow", "scipy", "skimage", "h5py"} <= set(found)
    return found


@pytest.fixture
def without(missing, tmp_path):
    def run(*words, code=MAIN):
        return finish(start_python("-c", PROGRAM.format(missing=missing, code=code), *words, cwd=tmp_path))

    return run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    datasets.write(datasets.Shapes(range(6), 64), folder := tmp_path_factory.mktemp("data") / "shapes", "labelme")
    return folder


def test_help_lists_every_command(without):
    status, output = without("--help")
    assert status == 0, output
    assert {"train", "detect", "evaluate", "serve", "doctor"} <= set(output.split())


def test_the_modules_that_run_an_export_import(without):
    code = "import mrcnn.serving.app, mrcnn.inference.tracking.motion; mrcnn.load, mrcnn.detect, mrcnn.evaluate"
    status, output = without(code=code)
    assert status == 0, output


@pytest.mark.parametrize(
    "line",
    ["train DATA", "demo", "doctor", "convert H5 out.h5", "export H5 out.onnx", "detect H5 DATA", "evaluate H5 DATA"],
)
def test_what_needs_tensorflow_says_how_to_install_it(without, data, line):
    status, output = without(*({"DATA": data, "H5": TRAINED}.get(word, word) for word in line.split()))
    assert status == 1
    assert re.search(r"TensorFlow is not installed.*\.onnx.*\n  python -m pip install \.\n", output), output
    assert "Traceback" not in output


def test_so_does_training_from_python(without):
    assert "TensorFlow is not installed" in without(code="import mrcnn; mrcnn.train('data')")[1]


def test_label_images_name_their_package(without, tmp_path):
    datasets.write(datasets.Shapes(range(3), 64), tmp_path / "cells", "labels")
    status, output = without("check", "cells")
    assert status == 1
    assert 'pip install "scikit-image"' in output


def test_drawing_and_loading_start_without_the_slow_imports():
    code = """
import sys, numpy as np, mrcnn.cli.detect, mrcnn.inference.detect.job
from mrcnn.drawing.overlay import draw_instances
assert draw_instances(np.zeros((40, 40, 3), np.uint8), [[5, 5, 30, 30]], None, [1], ["BG", "cell"]).any()
print(*sys.modules)
"""
    status, output = finish(start_python("-c", code))
    assert status == 0, output
    assert not {"tensorflow", "matplotlib", "scipy", "skimage", "h5py", "onnx"} & set(output.split())


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    runtime.record(folder := tmp_path_factory.mktemp("export"))
    return folder


@pytest.mark.slow
def test_the_commands_import_no_tensorflow_where_it_is_installed(recorded, tmp_path):
    runtime.compare(recorded)
    (tmp_path / "nothing.py").touch()
    flags = ["--import", tmp_path / "nothing.py", "--replicas", 1, "--min-score", 0.3, "--set", "BATCH_SIZE=2"]
    runtime.run("detect", recorded / "model.onnx", recorded / "photo.png", "--out", tmp_path / "out", *flags)


@pytest.mark.slow
def test_sam_is_refused_when_the_export_is_opened(without, recorded, tmp_path):
    import onnx

    model = onnx.load(recorded / "model.onnx")
    (entry,) = (each for each in model.metadata_props if each.key == "mrcnn")
    description = json.loads(entry.value)
    description["config"]["OUTLINES"] = "sam"
    entry.value = json.dumps(description)
    onnx.save(model, tmp_path / "sam.onnx")

    status, output = without(code="import mrcnn; mrcnn.load('sam.onnx')")
    assert status == 1
    assert re.search(r"--set OUTLINES=None.*\n  python -m pip install \.", output)
    status, output = without("detect", "sam.onnx", recorded / "photo.png", "--set", "OUTLINES=None")
    assert status == 0, output


@pytest.mark.slow
def test_the_network_is_read_as_the_onnx_package_reads_it(recorded):
    import onnx

    from mrcnn.inference.onnx_file import read_export

    whole = onnx.load(recorded / "model.onnx")
    network = onnx.load_model_from_string(read_export(recorded / "model.onnx")[0].SerializeToString())
    for field in ("node", "initializer"):
        expected = [each for each in getattr(whole.graph, field) if each.name.startswith("network/")]
        assert expected
        assert list(getattr(network.graph, field)) == expected
    assert network.opset_import == whole.opset_import
