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
    "Detected",
    "Detections",
    "Evaluation",
    "Model",
    "Report",
    "Run",
    "check",
    "detect",
    "evaluate",
    "load",
    "train",
]

if TYPE_CHECKING:
    from mrcnn.checking.report import Report
    from mrcnn.evaluation.report import Evaluation
    from mrcnn.results.detections import Detections
    from mrcnn.workflows.data_check import check
    from mrcnn.workflows.detected import Detected
    from mrcnn.workflows.detection import detect
    from mrcnn.workflows.fine_tuning import train
    from mrcnn.workflows.loaded_model import Model, load
    from mrcnn.workflows.results import Run
    from mrcnn.workflows.scoring import evaluate
else:
    _MODULES = {
        "Report": "checking.report",
        "Evaluation": "evaluation.report",
        "Detections": "results.detections",
        "check": "workflows.data_check",
        "detect": "workflows.detection",
        "Detected": "workflows.detected",
        "train": "workflows.fine_tuning",
        "Model": "workflows.loaded_model",
        "load": "workflows.loaded_model",
        "evaluate": "workflows.scoring",
        "Run": "workflows.results",
    }

    def __getattr__(name):
        if name in _MODULES:
            return getattr(importlib.import_module(f"mrcnn.{_MODULES[name]}"), name)
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"mrcnn.{name}"):
            return importlib.import_module(f"mrcnn.{name}")
        raise AttributeError(f"module 'mrcnn' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
