"""The engine that runs an export's network in ONNX Runtime, on the CPU. It needs no TensorFlow."""

import copy
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import loky
import numpy as np

from mrcnn.compatibility import FULL_INSTALL, has_tensorflow, needing
from mrcnn.config import REFINING_NAMES, RESIZING_NAMES, Config
from mrcnn.inference.counting import Rules
from mrcnn.inference.engine import Prediction, network_inputs, prediction_of, thresholds
from mrcnn.inference.molding import Molded
from mrcnn.inference.onnx_file import INPUT, OUTPUT, Description
from mrcnn.structures.anchors import normalised_anchors
from mrcnn.weights.stored_config import config_to_json

if TYPE_CHECKING:
    import onnx

# An export's network takes these two as inputs, and does not read the others.
_OPEN_NAMES = {"DETECTION_MIN_CONFIDENCE", "DETECTION_CLASSES", *RESIZING_NAMES, *REFINING_NAMES}
_OPEN_NAMES |= {"DEVICE", "IMAGES_PER_GPU", "TRAIN_CROP_DIM"}
# ONNX Runtime checks the whole graph again after each pass that changes it. These passes take a quarter of the time to
# open an export, and make it no faster.
_IDLE_PASSES = {"GatherSliceToSplitFusion", "MatmulTransposeFusion", "MatMulAddFusion", "GemmActivationFusion"}


class OnnxEngine:
    """Runs `network`, the middle part of the export `source`, which searches a crowded image again by itself."""

    memory_errors = (MemoryError,)
    concurrency, is_tuned_for_each_size = 1, False

    def __init__(self, network: "onnx.ModelProto", description: Description, config: Config, source: str) -> None:
        with needing("onnxruntime", f"Opening {source}"):
            import onnxruntime

        self.description, self.provenance = description, description.provenance
        self.config, self._source = config, source
        options = onnxruntime.SessionOptions()
        # By default it counts all the machine's cores, whatever a container allows, and its idle threads spin.
        options.intra_op_num_threads, options.log_severity_level = loky.cpu_count(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        try:
            self._session = onnxruntime.InferenceSession(
                network.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=_IDLE_PASSES
            )
        except Exception as error:  # ONNX Runtime's errors share no class.
            raise ValueError(f"ONNX Runtime refuses {source}: {error} Upgrade it, or export the model again.") from None
        self._anchors = functools.lru_cache(8)(functools.partial(normalised_anchors, config))

    def with_settings(self, config: Config, given: Collection[str]) -> "OnnxEngine":
        """Return an engine with the same network and `config`, of which the user has set the names `given`."""
        check_open(config, given, self.description, self._source)
        return self.with_threshold(config)

    def with_threshold(self, config: Config) -> "OnnxEngine":
        engine = copy.copy(self)
        engine.config = config
        return engine

    def run(self, images: Sequence[Molded], rules: Rules | None) -> list[Prediction]:
        return [self._search(image, rules) for image in images]

    def inputs_for(self, molded: Molded, rules: Rules | None) -> dict[str, np.ndarray]:
        inputs = network_inputs([molded])
        inputs |= {"anchors": self._anchors(molded.image.shape[:2]), **thresholds(self.config, rules)}
        return {INPUT + name: value for name, value in inputs.items()}

    def _search(self, molded: Molded, rules: Rules | None) -> Prediction:
        try:
            results = self._session.run(None, self.inputs_for(molded, rules))
        except Exception as error:  # ONNX Runtime's errors share no class, and none of them means a lack of memory.
            if "Failed to allocate memory" in str(error) or "bad_alloc" in str(error):
                raise MemoryError(str(error)) from error
            raise
        names = (output.name.removeprefix(OUTPUT) for output in self._session.get_outputs())
        return prediction_of({name: values[0] for name, values in zip(names, results, strict=True)})


def check_open(config: Config, given: Collection[str], description: Description, source: str) -> None:
    """Raise an error if the export cannot run with `config`, of which the user has set the names `given`."""
    if config.OUTLINES and not has_tensorflow():
        raise ImportError(
            f"{source} has OUTLINES={config.OUTLINES!r}, and SAM needs TensorFlow, which is not installed. Pass "
            f"--set OUTLINES=None for the model's own masks, or run this in a clone of mask-rcnn:\n  {FULL_INSTALL}"
        )
    values = config_to_json(config)
    for name in sorted(set(given) - _OPEN_NAMES):
        if name == "GPU_COUNT" and config.GPU_COUNT > 1:
            raise ValueError(f"{source} runs on the CPU, so it takes no replicas. Use its checkpoint on GPUs.")
        is_changed = values.get(name) != description.config.get(name) or name in (description.free_limits or ())
        if is_changed and name != "GPU_COUNT":
            raise ValueError(
                f"{name} cannot be changed in the export {source}. Export the checkpoint again with --set {name}=..."
            )
