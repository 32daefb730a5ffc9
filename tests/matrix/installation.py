"""Checks of a combination's installation, which .ci/in-container runs in its container."""

import json
import subprocess
import sys
import tempfile
import warnings

from mrcnn.compatibility import TESTED_COMBINATIONS, UntestedStackWarning


def is_combination(name):
    """What is imported is the wheel, on the combination's versions, and it does not warn of them."""
    warnings.simplefilter("error", UntestedStackWarning)
    import keras
    import numpy
    import tensorflow

    import mrcnn.model

    (combination,) = (combination for combination in TESTED_COMBINATIONS if combination.name == name)
    found = "{}.{}".format(*sys.version_info), tensorflow.__version__, keras.__version__, numpy.__version__
    assert found == combination[:4], found
    assert "site-packages" in mrcnn.model.__file__
    print("Python {}, TensorFlow {}, Keras {}, NumPy {}".format(*found))


def keeps_tensorflow(lock, wheel, scratch):
    """With nothing but TensorFlow installed, pip's plan for the wheel adds packages and replaces none."""

    def output(*command):
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        output("uv", "venv", "--quiet", "--python", sys.executable, folder)
        output("uv", "pip", "install", "--quiet", "--python", folder, "--constraint", lock, "tensorflow")
        pip = sys.executable, "-m", "pip", "--quiet", "--python", folder
        listed = json.loads(output("uv", "pip", "list", "--quiet", "--python", folder, "--format", "json"))
        plan = json.loads(output(*pip, "install", "--dry-run", "--report", "-", wheel))["install"]
    present = {entry["name"] for entry in listed}
    planned = {entry["metadata"]["name"].lower().replace("_", "-") for entry in plan}
    assert "tensorflow" in present
    assert "mask-rcnn" in planned
    assert not present & planned, f"pip would replace {present & planned}"
    print(f"pip adds {len(planned)} packages to {len(present)}, and replaces none")


if __name__ == "__main__":
    {"is-combination": is_combination, "keeps-tensorflow": keeps_tensorflow}[sys.argv[1]](*sys.argv[2:])
