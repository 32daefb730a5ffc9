"""HEAD_INIT = "fine_tuning": starting weights for new heads on a pretrained backbone.

With Glorot's initialisation the output layers start far from zero. Their errors then fill the clipped gradient
for hundreds of steps, which is most of a short run.
"""

import re
import zlib
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

# Layer name: the standard deviation of its kernel, or a gain that is divided by the root of its inputs.
_DEVIATIONS = {"rpn_class_raw|rpn_bbox_pred|mrcnn_class_logits|mrcnn_mask": 0.01, "mrcnn_bbox_fc": 0.001}
_GAINS = {r"fpn_c\dp\d": 0.5, r"fpn_p\d": 0.7, r"rpn_conv_shared|mrcnn_class_conv\d": 1.0, r"mrcnn_mask_conv\d": 2**0.5}


def start_for_fine_tuning(variables: Mapping[str, tf.Variable], seed: int) -> None:
    """Draw the kernels of the pyramid and the heads again. `variables` is keyed by "layer/role"."""
    for key, variable in variables.items():
        shape = tuple(variable.shape)
        gains = {pattern: gain / np.sqrt(np.prod(shape[:-1])) for pattern, gain in _GAINS.items()}
        for pattern, deviation in (_DEVIATIONS | gains).items():
            if re.fullmatch(f"({pattern})/kernel", key):
                rng = np.random.default_rng([seed, zlib.crc32(key.encode())])
                variable.assign(rng.standard_normal(shape, np.float32) * np.float32(deviation))
