"""Backbones by name. Each turns an image [batch, H, W, C] into the stages C2 to C5, of stride 4 to 32."""

from functools import partial
from typing import Any

from mrcnn.config import Config
from mrcnn.network.backbones.adapters import normalise_stages, pyramid_from_one_stride, scale_stages
from mrcnn.network.backbones.applications import APPLICATIONS
from mrcnn.network.backbones.convnext import convnext_graph
from mrcnn.network.backbones.declaration import Backbone
from mrcnn.network.backbones.mobilenet import mobilenet_graph
from mrcnn.network.backbones.resnet import RESNET_BLOCKS, resnet_stages, tiny_graph
from mrcnn.network.backbones.torch_resnet import designed_resnet_graph
from mrcnn.network.backbones.vit import vit_graph
from mrcnn.weights.foreign.backbones import CONVNEXT, DINOV2, MOBILENET
from mrcnn.weights.foreign.key_plans import CONVNEXT_TINY, DINOV2_SMALL
from mrcnn.weights.foreign.resnet_designs import IMAGENET_MEAN, IMAGENET_STD, RESNET_DESIGNS

_BUILT_IN = {
    **{
        name: Backbone(partial(resnet_stages, architecture=name, stage5=True, fusable=True), exact=True)
        for name in RESNET_BLOCKS
    },
    **{
        name: Backbone(partial(designed_resnet_graph, design=x), x.mean, x.std, x.imagenet, exact=True)
        for name, x in RESNET_DESIGNS.items()
    },
    **{name: Backbone(x.features, x.mean, x.std, exact=x.exact) for name, x in APPLICATIONS.items()},
    **{
        x.backbone: Backbone(graph, IMAGENET_MEAN, IMAGENET_STD, x.hub_name, exact=True, adapter=adapter)
        for x, graph, adapter in [
            (CONVNEXT, partial(convnext_graph, design=CONVNEXT_TINY), normalise_stages),
            (DINOV2, partial(vit_graph, design=DINOV2_SMALL), pyramid_from_one_stride),
        ]
    },
    MOBILENET.backbone: Backbone(
        mobilenet_graph,
        IMAGENET_MEAN,
        IMAGENET_STD,
        MOBILENET.hub_name,
        exact=True,
        # The batch norms of the published weights give the stages deviations of 5 to 10.
        adapter=partial(scale_stages, factor=1 / 8),
    ),
    "tiny": Backbone(tiny_graph, exact=True),
}
_BACKBONES = dict(_BUILT_IN)


def backbone_names() -> list[str]:
    return list(_BACKBONES)


def register_backbone(name: str, backbone: Backbone) -> None:
    """Make `name` a value for Config.BACKBONE. Checkpoints store the name, so register it before opening one."""
    if not isinstance(name, str) or not isinstance(backbone, Backbone):
        raise TypeError(f"Expected a name and a Backbone, received {name!r} and {backbone!r}. Pass Backbone(function).")
    if name in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in backbone, and checkpoints rely on that. Choose another name.")
    _BACKBONES[name] = backbone


def backbone_of(config: Config) -> Backbone:
    if callable(config.BACKBONE):
        return Backbone(partial(config.BACKBONE, stage5=True))
    if not isinstance(config.BACKBONE, str) or config.BACKBONE not in _BACKBONES:
        raise ValueError(
            f"Config.BACKBONE is {config.BACKBONE!r}. Set it to one of {', '.join(_BACKBONES)}, or to a function. "
            "For a name of your own, call mrcnn.model.register_backbone first."
        )
    return _BACKBONES[config.BACKBONE]


def build_backbone(image: Any, config: Config) -> tuple[list[Any], list[Any]]:
    """Apply Config.BACKBONE to the symbolic, mean-subtracted `image`.

    Returns the backbone's four stages, and the maps C2 to C5 for the neck. These differ only if it has an adapter.
    """
    backbone = backbone_of(config)
    scaled = backbone.scale_input(image)
    stages = backbone.features(scaled, train_bn=config.TRAIN_BN)
    if not isinstance(stages, list | tuple) or len(stages) not in (4, 5):
        raise ValueError(
            f"The BACKBONE function must return the five stages [C1, C2, C3, C4, C5], but returned {stages!r}. "
            "C1 is not used, and may be None or left out."
        )
    stages = list(stages[-4:])
    maps = backbone.adapter(scaled, stages) if backbone.adapter else stages
    if not isinstance(maps, list | tuple) or len(maps) != 4:
        raise ValueError(f"The backbone's adapter must return the four maps [C2, C3, C4, C5], but returned {maps!r}.")
    return stages, list(maps)
