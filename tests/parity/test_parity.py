"""Results recorded from matterport/Mask_RCNN at commit 3deaec5 (TensorFlow 1.15.5, Keras 2.2.4)."""

import functools
import importlib
import inspect
import json
from pathlib import Path

import numpy as np
import pytest

from mrcnn.config import Config
from tests.parity import cases

RECORDED = Path(__file__).with_name("recorded")
API = json.loads((RECORDED / "api.json").read_text())
SEED = 3
ON_A_DEVICE = [pytest.param(case, marks=pytest.mark.gpu) for case in ("layers", "resnet50")]


def _largest(x):
    return float(np.abs(x).max(initial=0))


def _mask_error(got, want):
    differing = (got.astype(bool) ^ want.astype(bool)).sum((0, 1))
    return _largest(differing / np.maximum(want.astype(bool).sum((0, 1)), 100))


# rule: (error of `got` against `want`, largest error allowed)
RULES = {
    "equal": (lambda got, want: _largest(got - want), 0),
    "close": (lambda got, want: _largest((got - want) / (1 + np.abs(want))), 1e-5),
    "pixels": (lambda got, want: _largest(got - want), 1),
    "masks": (_mask_error, 0.02),
    "scores": (lambda got, want: _largest(got - want), 1e-3),
    "tensor": (lambda got, want: _largest(got - want) / _largest(want), 1e-3),
}


@pytest.mark.parametrize("case", ["geometry", "resizing", "metrics", "targets", *ON_A_DEVICE])
def test_arrays_match_the_recording(case):
    results = getattr(cases, case)(SEED)
    with np.load(RECORDED / f"{case}.npz") as recorded:
        assert set(results) == set(recorded.files)
        for key, want in recorded.items():
            measure, allowed = RULES[key.split("|")[1]]
            assert np.shape(results[key]) == want.shape, key
            assert measure(np.asarray(results[key], float), want.astype(float)) <= allowed, key


def test_every_public_name_keeps_its_parameters():
    for path, want in API["calls"].items():
        module, *names = path.split(".")
        item = functools.reduce(getattr, names, importlib.import_module(f"mrcnn.{module}"))
        parameters = inspect.signature(item.__init__ if inspect.isclass(item) else item).parameters.values()
        positional = [p for p in parameters if p.name != "self" and p.kind == p.POSITIONAL_OR_KEYWORD]
        got = [[p.name, repr(p.default)][: len(w)] for p, w in zip(positional, want, strict=False)]
        assert got == want, path
        assert all(p.default is not p.empty for p in positional[len(want) :]), path


def test_config_keeps_its_defaults():
    config = Config()
    got = json.loads(json.dumps({name: getattr(config, name) for name in API["config"]}, default=np.ndarray.tolist))
    assert got == API["config"]
