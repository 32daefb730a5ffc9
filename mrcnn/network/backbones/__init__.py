"""Backbones by name. Each turns a mean-subtracted image [batch, H, W, C] into stages C1 to C5, of stride 2 to 32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from mrcnn.config import Config
from mrcnn.network.backbones.resnet import RESNET_BLOCKS, resnet_graph
from mrcnn.network.backbones.tiny import tiny_graph
from mrcnn.network.backbones.torch_resnet import TORCH_RESNETS, torch_resnet_graph

_BACKBONES: dict[str, Callable[..., Sequence[Any]]] = {
    **{name: partial(resnet_graph, architecture=name, stage5=True) for name in RESNET_BLOCKS},
    **{name: partial(torch_resnet_graph, architecture=name) for name in TORCH_RESNETS},
    "tiny": tiny_graph,
}


def build_backbone(image: Any, config: Config) -> list[Any]:
    """Apply Config.BACKBONE to the symbolic `image` and return C2 to C5."""
    if callable(config.BACKBONE):
        stages = config.BACKBONE(image, stage5=True, train_bn=config.TRAIN_BN)
    elif config.BACKBONE in _BACKBONES:
        stages = _BACKBONES[config.BACKBONE](image, train_bn=config.TRAIN_BN)
    else:
        raise ValueError(
            f"Config.BACKBONE is {config.BACKBONE!r}. Set it to one of {', '.join(_BACKBONES)}, or to a function."
        )
    if not isinstance(stages, list | tuple) or len(stages) != 5:
        raise ValueError(
            f"The BACKBONE function must return the five stages [C1, C2, C3, C4, C5], but returned {stages!r}. "
            "C1 is not used and may be None."
        )
    return list(stages[1:])
