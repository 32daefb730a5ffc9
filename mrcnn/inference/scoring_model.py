"""A copy of a model that detects under the rules for AP."""

import copy
import dataclasses
import os
import weakref
from collections.abc import Mapping
from typing import Any

from mrcnn.inference import evaluate
from mrcnn.inference.model import Model, counting_of
from mrcnn.weights.stored_config import pixel_defaults

_twins = weakref.WeakKeyDictionary[Any, Any]()


class _Quiet(Model):
    def __call__(self, image: Any, **_: Any) -> Any:  # type: ignore[override]
        from mrcnn.inference.model import _Pixels

        return self._detect([_Pixels(image)], None, None)[0]


def scoring_model(source: Any, settings: Mapping[str, object], *, tidy: bool = False) -> Model:
    """Return a Model with the present weights of `source`, which detects under the rules for AP."""
    from mrcnn.matterport.mask_rcnn import MaskRCNN
    from mrcnn.network.model import NetworkModel
    from mrcnn.network.variables import copy_weights

    if isinstance(source, NetworkModel):
        if source not in _twins:
            config = copy.copy(source.settings)
            vars(config).pop("BATCH_SIZE", None)
            vars(config).update(evaluate._for_detection(config.IMAGE_RESIZE_MODE), GPU_COUNT=1, IMAGES_PER_GPU=1)
            vars(config).update({**pixel_defaults(config.to_dict()), **evaluate.SCORING, **settings})
            _twins[source] = MaskRCNN("inference", config, None)
        model = _twins[source]
        copy_weights(source, model.inner_model)
        model.class_names, model.inner_model.provenance, model.given_settings = (
            source.class_names,
            source.provenance,
            (),
        )
        model.counting = counting_of(model).for_scoring(settings)
    elif isinstance(source, str | os.PathLike):
        model = evaluate.open_for_scoring(source, **settings)
    else:
        model = evaluate.copy_for_scoring(source.mask_rcnn if isinstance(source, Model) else source, settings)
    model.counting = dataclasses.replace(counting_of(model), always_tidy=tidy)
    return _Quiet(model)
