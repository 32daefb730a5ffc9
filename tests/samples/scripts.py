"""Running a sample as its users do: as a lone copy, in a folder of their own."""

import functools
import importlib.util
import shutil
from types import SimpleNamespace

import h5py
import numpy as np

from tests.support import ROOT, TinyConfig, finish, start_python, tiny_config

_SMALL = {name: value for name, value in vars(TinyConfig).items() if name.isupper()}
for _name in ("NAME", "NUM_CLASSES", "DEVICE"):
    del _SMALL[_name]
TINY = ["--device=cpu", *(f"--set={name}={value}" for name, value in _SMALL.items())]
# Tracing takes most of the time, so as little is traced as will do.
FROM_SCRATCH = ["--weights=none", "--layers=mrcnn_class_logits", *TINY, "--set=VALIDATION_STEPS=0"]


@functools.cache
def sample(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "samples" / name / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_sample(name, folder, *arguments, status=0):
    shutil.copy(ROOT / "samples" / name / f"{name}.py", folder)
    code, output = finish(start_python(f"{name}.py", *arguments, cwd=folder))
    assert (code, "Traceback" in output) == (status, False), output
    return output


def checkpoints(folder):
    return sorted(folder.glob("logs/*/mask_rcnn_*.h5"))


def make_eager(checkpoint):
    """Raise two biases, so that a barely trained model calls every ROI class 1 and fills its box."""
    with h5py.File(checkpoint, "r+") as file:
        for layer in ("mrcnn_class_logits", "mrcnn_mask"):
            file[f"{layer}/{layer}/bias:0"][1] = 50


def stand_in(find, **settings):
    """A model whose detections are known: `find` takes an image, and returns masks [H, W, N] and class ids [N]."""
    from mrcnn.utils import extract_bboxes

    def detect(images):
        found = map(find, images)
        return [
            {"masks": masks, "rois": extract_bboxes(masks), "class_ids": ids, "scores": np.linspace(1, 0.5, len(ids))}
            for masks, ids in found
        ]

    return SimpleNamespace(detect=detect, config=tiny_config(**settings))
