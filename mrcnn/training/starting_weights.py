"""Opening the weights that a new run starts from, and loading them into a network with other classes."""

from collections.abc import Mapping

from mrcnn.config import Config
from mrcnn.network.backbones import backbone_of
from mrcnn.network.model import NetworkModel
from mrcnn.network.pretrained import imagenet_weights_for, open_weights_for
from mrcnn.network.variables import flat_variables, read_variable
from mrcnn.training import recipe
from mrcnn.weights.classes import carry_over_classes, describe_classes
from mrcnn.weights.sources import open_weights
from mrcnn.weights.stored import StoredWeights, by_layer


def open_starting_weights(name: str | None, asked: Mapping[str, object], defaults: recipe.Defaults) -> StoredWeights:
    """Open the weights called `name`. By default they are the ImageNet weights of the BACKBONE that was `asked` for."""
    if name == recipe.NO_WEIGHTS:
        backbone = asked.get("BACKBONE", defaults.backbone)
        return StoredWeights(name, {}, backbone=backbone if isinstance(backbone, str) else None)
    if "BACKBONE" not in asked:
        return open_weights(name or defaults.weights)
    config = Config()
    vars(config).update(BACKBONE=asked["BACKBONE"])
    backbone_of(config)  # An unknown backbone raises here, as its fix is not the one below.
    try:
        name = name or imagenet_weights_for(config)
    except ValueError as error:
        raise ValueError(f"{error} To train it from scratch, give the weights as {recipe.NO_WEIGHTS!r}.") from None
    return open_weights_for(config.BACKBONE, name)


def load_starting_weights(model: NetworkModel, weights: StoredWeights, class_names: list[str]) -> None:
    """Load `weights`. The outputs for a class are kept only if its name is among `class_names`."""
    if not weights.groups:
        print("No weights are loaded, so the network starts as it was built.", flush=True)
        return
    restarted: list[str] = []
    if recipe.has_heads(weights):
        if weights.class_names != class_names:
            print(describe_classes(weights, class_names), flush=True)
        by_class = {*weights.layers_by_class(), *(name for part in model.network.all_parts for name in part.by_class)}
        layers = by_layer(flat_variables(model))
        initial = {x: {role: read_variable(v) for role, v in layers[x].items()} for x in layers if x in by_class}
        weights, restarted = carry_over_classes(weights, class_names, model.settings.NUM_CLASSES, initial)
    model.assign(weights, [*restarted, *recipe.keypoint_layers_to_restart(weights, model.settings)])
