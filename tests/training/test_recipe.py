"""What `mrcnn.train` chooses by itself: the heads, the scale, the length and the presets."""

import msgspec
import numpy as np
import pytest
import yaml

import mrcnn
from mrcnn.config import Config
from mrcnn.conventions import SUBPIXEL
from mrcnn.datasets import Shapes
from mrcnn.datasets.dataset import Dataset
from mrcnn.model import ColourJitter, Flip, MaskRCNN, ScaleJitter, Zoom
from mrcnn.training import recipe, run_config
from mrcnn.training.recipe.defaults import AugmentationStep, ScheduleRule
from mrcnn.training.recipe.scale import Sizes, most_in_a_tile
from mrcnn.training.run_record import RunRecord
from mrcnn.training.starting_weights import open_starting_weights
from mrcnn.weights.h5 import read_h5
from mrcnn.weights.stored import StoredWeights
from mrcnn.weights.stored_config import config_to_json
from tests.support import TRAINED, TRAINED_BY_RECIPE, Data

SMALL = {"TOP_DOWN_PYRAMID_SIZE": 16, "RPN_HEAD_WIDTH": 16, "FPN_CLASSIF_FC_LAYERS_SIZE": 32, "MASK_HEAD_WIDTH": 16}
MACHINE = {"DEVICE": "cpu", "GPU_COUNT": 1, "DATA_WORKERS": 0}
NEW = recipe.Recipe(defaults=recipe.DEFAULTS)


class Blocks(Dataset):
    """Images of `sizes`, each with a square of `side` pixels."""

    def __init__(self, sizes, side):
        super().__init__()
        self.sizes, self.side = sizes, side
        self.add_class("blocks", 1, "block")
        for number in range(len(sizes)):
            self.add_image("blocks", number, None)
        self.prepare()

    def load_image(self, image_id):
        return np.full((*self.sizes[image_id], 3), image_id, np.uint8)

    def load_mask(self, image_id):
        mask = np.zeros((*self.sizes[image_id], 1), bool)
        mask[2 : 2 + self.side, 2 : 2 + self.side] = True
        return mask, np.int32([1])


@pytest.mark.parametrize(
    ("sizes", "side", "want"),
    [
        ([(600, 800)] * 2, 300, (512, None, None)),
        ([(90, 128)] * 2, 20, (256, None, None)),
        ([(1500, 2000)] * 2, 62, (1024, None, 384)),
        ([(256, 256), (1000, 1400)], 10, (1024, 2, 384)),
        ([(3000, 4000)], 64, (1024, 0.5, 384)),
    ],
    ids=["large objects", "small images", "small objects", "tiny objects", "huge images"],
)
def test_the_scale_brings_small_objects_to_32_pixels_and_enlarges_twice_at_most(sizes, side, want):
    config = recipe.sized_config(None)
    config.NUM_CLASSES = 2
    vars(config).update(recipe.for_objects(recipe.measure(Blocks(sizes, side), config)))
    assert want == (config.IMAGE_MAX_DIM, config.IMAGE_SCALE, config.TRAIN_CROP_DIM)


def test_objects_too_large_for_a_tile_keep_the_image_whole_and_a_tile_gets_room_for_its_share():
    roots, image = np.repeat([60, 2500], [95, 5]), np.array([[3000, 4000]])
    assert recipe.for_objects(Sizes(image, np.array([100]), [roots], [roots]))["IMAGE_MAX_DIM"] == 1344
    config, crowded = recipe.sized_config(1000), Sizes(image, np.array([6000]), [roots], [roots])
    assert most_in_a_tile(crowded, config) is None
    config.IMAGE_SCALE = 2
    assert most_in_a_tile(crowded, config) == pytest.approx(250, abs=1)


def test_check_judges_objects_at_the_scale_that_training_would_choose():
    data = Blocks([(1500, 2000)], 3)
    assert not mrcnn.check(data).problems
    assert [problem.kind for problem in mrcnn.check(data, size=128).problems] == ["too_small"]


def chosen(data=None, weights="none", size=64, least=0, stored=NEW, epochs=5, flips=None, **asked):
    """Return the config and the recipe of a run before its first step."""
    asked = (SMALL | {"BACKBONE": "tiny"} if weights == "none" else {}) | MACHINE | {"IMAGES_PER_GPU": 1} | asked
    validation = Blocks([(64, 65)], 9) if data else Shapes([99], 64)
    request = recipe.Request(asked, size, epochs, flips=flips, least_images=least)
    start = open_starting_weights(weights, asked, stored.defaults)
    return recipe.choose(recipe.RunData(data or Data(6), validation, validation), start, request, stored)


def started(*arguments, **options):
    return chosen(*arguments, **options)[0]


@pytest.mark.parametrize(
    ("backbone", "widths"),
    [
        ("torch_mobilenetv3_large_100", (48, 48, 48, 128)),
        ("torch_resnet18", (128, 64, 96, 256)),
        ("torch_resnet34", (128, 128, 96, 256)),
        ("torch_resnet50", (256, 512, 192, 512)),
    ],
)
def test_the_widths_of_new_heads_follow_the_backbone(backbone, widths):
    request, validation = recipe.Request(MACHINE, 64, 1), Shapes([99], 64)
    weights = StoredWeights("x", {"stem": {}}, backbone=backbone)
    config, _ = recipe.choose(recipe.RunData(Data(2), validation, validation), weights, request, NEW)
    pyramid, rpn = config.TOP_DOWN_PYRAMID_SIZE, config.RPN_HEAD_WIDTH
    assert widths == (pyramid, rpn, config.MASK_HEAD_WIDTH, config.FPN_CLASSIF_FC_LAYERS_SIZE)


def test_every_setting_that_the_recipe_changes_has_a_reason():
    config, made = chosen(size=None, OPTIMIZER="sgd")
    usual = config_to_json(Config())
    changed = {name for name, value in config_to_json(config).items() if value != usual[name]}
    explained = [name for choice in made.choices for name in choice.names]
    assert changed - set(explained) <= MACHINE.keys()
    assert len(explained) == len(set(explained))
    assert "These settings were asked for.\n  BACKBONE = 'tiny'" in str(made)
    assert str(made).endswith("Augmentation: Zoom(0.7, 1.4), Flip(0.5, 0.0)")


def test_a_run_without_a_checkpoint_starts_again_by_its_stored_recipe(monkeypatch):
    config, made = chosen()
    stored = msgspec.json.decode(msgspec.json.encode(made), type=recipe.Recipe)
    # A later release chooses by another rule.
    monkeypatch.setattr("mrcnn.training.recipe.choosing.for_new_heads", lambda *_: {})
    again, kept = chosen(stored=stored)
    assert (config_to_json(again), kept) == (config_to_json(config), stored)
    # With another batch, the length and the rate have to be chosen anew.
    assert (config.STEPS_PER_EPOCH, started(stored=stored, IMAGES_PER_GPU=2).STEPS_PER_EPOCH) == (6, 3)


def test_a_run_keeps_the_defaults_that_it_began_with_when_it_gets_more_epochs():
    jitter = [AugmentationStep("ScaleJitter", (0.9, 1.1)), AugmentationStep("Flip", (0.25, 0))]
    own = msgspec.structs.replace(recipe.DEFAULTS, schedule=ScheduleRule(0.5, 99, 0.7), subpixel_augmentation=jitter)
    config, made = chosen(stored=recipe.Recipe(defaults=own), epochs=15)
    assert (config.LR_WARMUP_STEPS, config.LR_DECAY_STEPS) == (45, [63])
    assert recipe.augmentation(config, made.augmentation) == [ScaleJitter(0.9, 1.1), Flip(0.25)]

    stored = msgspec.structs.replace(made, schedule=None)
    checkpoint, data = read_h5(TRAINED_BY_RECIPE), recipe.RunData(*[Data(6)] * 3)
    request = recipe.Request(MACHINE | {"STEPS_PER_EPOCH": 6}, 64, 50, flips="both")
    config, made = recipe.choose(data, checkpoint, request, stored, resumes=True)
    assert (config.LR_WARMUP_STEPS, config.LR_DECAY_STEPS) == (99, [210])
    assert recipe.augmentation(config, made.augmentation) == [ScaleJitter(0.9, 1.1), Flip(0.5, 0.5)]


def test_an_epoch_covers_large_images_and_repeats_few_and_trained_anchors_stay():
    config = started(Blocks([(960, 1152)] * 2, 10), weights=str(TRAINED), size=None)
    assert (config.IMAGE_SCALE, config.STEPS_PER_EPOCH, list(config.RPN_ANCHOR_SCALES)) == (2, 60, [14, 24])
    assert started(least=200).STEPS_PER_EPOCH == 200


def test_only_a_long_run_on_one_class_gets_the_stronger_augmentation():
    def variety(data, epochs, **asked):
        config, made = chosen(data, epochs=epochs, **asked)
        return recipe.augmentation(config, made.augmentation), config.COPY_PASTE

    one_class, strong = Blocks([(64, 64)] * 3, 20), [Zoom(0.6, 1.8), Flip(), ColourJitter()]
    assert variety(one_class, 20) == (strong, 0.5)
    assert variety(one_class, 19) == variety(None, 20) == ([Zoom(0.7, 1.4), Flip()], 0)
    assert variety(one_class, 20, USE_MASKS=False) == (strong, 0)


def test_what_is_asked_for_overrides_the_recipe_without_a_conflict():
    config = started(size=None, CONVENTIONS="matterport", IMAGE_RESIZE_MODE="crop", IMAGE_MIN_DIM=64)
    assert (config.BOX_STAGE, config.MASK_HEAD, config.OPTIMIZER, config.IMAGE_SCALE) == ("box", "mask", "adam", None)
    assert recipe.augmentation(config) == [Flip(), ScaleJitter(0.5, 1.25)]
    config = started(MASK_HEAD="mask", OPTIMIZER="sgd", LR_DECAY_STEPS=[9])
    assert (config.BOX_STAGE, config.MASK_SHAPE, config.LEARNING_RATE) == ("two_pass_box", [28, 28], 0.008)
    assert (config.LR_SCHEDULE, config.LR_DECAY_STEPS) == ("steps", [9])


def test_a_run_without_a_size_stores_its_scale_and_detection_then_cuts_tiles_unasked(tmp_path):
    class Mosaic(Shapes):
        def load_image(self, image_id):
            return np.pad(super().load_image(image_id), [(700, 0), (0, 30), (0, 0)], "edge")

        def load_mask(self, image_id):
            masks, class_ids = super().load_mask(image_id)
            return np.pad(masks, [(700, 0), (0, 30), (0, 0)]), class_ids

    data, options = Mosaic(range(6), 32), {"weights": TRAINED_BY_RECIPE, "layers": "mrcnn_class_logits"}
    run = mrcnn.train(data, data, out=tmp_path, epochs=1, STEPS_PER_EPOCH=1, **options, **MACHINE)
    stored = read_h5(run.best).config
    assert (stored["IMAGE_SCALE"], stored["TRAIN_CROP_DIM"], stored["OPTIMIZER"]) == (2, 384, "muon")
    assert (stored["BACKBONE_LR_FACTOR"], stored["LEARNING_RATE"]) == (0.25, 0.0015 / 4)
    assert "size" not in yaml.safe_load((run.folder / "config.yaml").read_text())
    assert run.metrics.mask["AP50"] > 0.3

    # No single view has room for the objects at both ends.
    model = mrcnn.load(run.best, DEVICE="cpu", DETECTION_MAX_INSTANCES=1, DETECTION_MIN_CONFIDENCE=0.2)
    both_ends = np.vstack([data.load_image(0)[::-1], data.load_image(0)])
    with pytest.warns(UserWarning, match="A tile reached"):
        tops = model(both_ends).boxes[:, 0]
    assert tops.min() < 32
    assert tops.max() > 1400
    square = {"IMAGE_RESIZE_MODE": "square", "IMAGE_MAX_DIM": 64}
    assert "IMAGE_SCALE = None in place of 2" in mrcnn.evaluate(model, Data(2), **square).notes[0]
    resized = MaskRCNN.from_checkpoint(run.best, **square)
    assert (resized.config.IMAGE_SCALE, resized.config.CONVENTIONS) == (None, SUBPIXEL)


def test_a_config_names_a_preset_and_keeps_a_length_that_the_recipe_chose_open(tmp_path):
    record = RunRecord(size=None, layers="3+", epochs=12, batch_size=1, least_images_in_an_epoch=128, recipe=NEW)
    run_config.write_config(
        tmp_path / "config.yaml", record, {"data": "photos", "replicas": 1, "augmentation": None, "device": None}
    )
    assert not {"epochs", "size", "STEPS_PER_EPOCH"} & run_config.read_config(tmp_path / "config.yaml").keys()
    (tmp_path / "config.yaml").write_text("model: quick")
    with pytest.raises(ValueError, match="received 'quick'"):
        mrcnn.train(Data(), config=tmp_path / "config.yaml")
    assert run_config.completed({"weights": "coco"}, tmp_path / "config.yaml") == {"weights": "coco"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "best.h5"}, "Expected one of 'tiny', 'fast', 'accurate' as the model, received 'best.h5'"),
        ({"model": "fast", "weights": "coco"}, "Give either the model or those"),
        ({"model": "accurate", "BACKBONE": "tiny"}, "Give either the model or those"),
    ],
)
def test_a_preset_is_not_mixed_with_other_weights(tmp_path, arguments, message):
    with pytest.raises(ValueError, match=message):
        mrcnn.train(Data(), out=tmp_path, **arguments)
    assert not any(tmp_path.iterdir())
