"""Mask R-CNN for current TensorFlow, with matterport's API and checkpoints.

    run = mrcnn.train("balloon", size=384, epochs=8)
    model = mrcnn.load(run.best)
    model("photo.jpg").save("found.jpg")

Importing this package loads no library. TensorFlow is loaded by the first call that needs it.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from mrcnn.version import __version__ as __version__

__all__ = [
    "Comparison",
    "Detected",
    "Detections",
    "Evaluation",
    "Model",
    "Report",
    "Run",
    "check",
    "compare",
    "detect",
    "evaluate",
    "load",
    "outline",
    "quantise",
    "train",
]

if TYPE_CHECKING:
    from mrcnn.detections import Detections
    from mrcnn.evaluation.comparison import Comparison
    from mrcnn.evaluation.result import Evaluation
    from mrcnn.inference.compare import compare
    from mrcnn.inference.detect.job import detect
    from mrcnn.inference.detect.request import Detected
    from mrcnn.inference.evaluate import evaluate
    from mrcnn.inference.export.quantising import quantise
    from mrcnn.inference.loading import load
    from mrcnn.inference.model import Model
    from mrcnn.training.check import check
    from mrcnn.training.checking.report import Report
    from mrcnn.training.outline import outline
    from mrcnn.training.results import Run
    from mrcnn.training.train import train
else:
    _MODULES = {
        "Report": "training.checking.report",
        "Evaluation": "evaluation.result",
        "Detections": "detections",
        "check": "training.check",
        "detect": "inference.detect.job",
        "Detected": "inference.detect.request",
        "outline": "training.outline",
        "train": "training.train",
        "Model": "inference.model",
        "load": "inference.loading",
        "evaluate": "inference.evaluate",
        "compare": "inference.compare",
        "Comparison": "evaluation.comparison",
        "quantise": "inference.export.quantising",
        "Run": "training.results",
    }

    def __getattr__(name):
        if name == "train":
            # Without TensorFlow, its module would stop at some other package that is missing too.
            importlib.import_module("mrcnn.compatibility").require_tensorflow()
        if name in _MODULES:
            return getattr(importlib.import_module(f"mrcnn.{_MODULES[name]}"), name)
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"mrcnn.{name}"):
            return importlib.import_module(f"mrcnn.{name}")
        raise AttributeError(f"module 'mrcnn' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
