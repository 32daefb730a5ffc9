"""Each format of run.json, as its release wrote it. Never write these files again: add a folder for a new format."""

from pathlib import Path

from mrcnn.config import Config
from mrcnn.loader.augmentation import Flip, ScaleJitter
from mrcnn.training import recipe
from mrcnn.training.run_record import FORMAT_VERSION, read_record

RECORDS = [read_record(Path(__file__).with_name("stored") / f"record{n}") for n in range(1, FORMAT_VERSION + 1)]
SCHEDULE = {"LR_WARMUP_STEPS": 0, "LR_DECAY_STEPS": [3]}


def test_every_format_gives_its_runs_arguments_and_split():
    for record in RECORDS:
        assert (record.weights, record.size, record.epochs, record.finished_epochs) == ("none", 64, 1, 1)
        assert [len(record.split[side]) for side in ("train", "val")] == [4, 2]


def test_a_run_of_format_1_gets_its_releases_recipe_and_keeps_its_photos_without_labels():
    stored = RECORDS[0].recipe
    assert (stored.schedule, RECORDS[0].data_options()["unlabelled"]) == (SCHEDULE, "background")
    assert recipe.augmentation(Config(), stored.defaults.augmentation) == [Flip(), ScaleJitter(0.5, 1.25)]
    assert stored.defaults.schedule.settings_for(9000) == {"LR_WARMUP_STEPS": 500, "LR_DECAY_STEPS": [7200]}
    # That release mirrored any classes, and kept every checkpoint.
    assert (stored.defaults.checks_mirroring, "KEEP_CHECKPOINTS" in stored.defaults.settings) == (False, False)


def test_a_run_of_format_2_keeps_its_patience_its_samples_and_its_whole_recipe():
    stored = RECORDS[1].recipe
    assert (RECORDS[1].patience, RECORDS[1].flips, len(RECORDS[1].samples)) == (3, "both", 6)
    assert (stored.settings["OPTIMIZER"], stored.settings["STEPS_PER_EPOCH"], stored.schedule) == ("muon", 4, SCHEDULE)
    assert str(stored).endswith("Augmentation: Zoom(0.7, 1.4), Flip(0.5, 0.5)")


def test_only_runs_from_format_3_outline_their_boxes_tune_their_detection_and_adapt_to_their_batch():
    assert [bool(record.recipe.defaults.batch) for record in RECORDS[:3]] == [False, False, True]
    for name in ("outlines_boxes", "tunes_detection"):
        assert [getattr(record.recipe.defaults, name) for record in RECORDS[:3]] == [False, False, True]


def test_runs_of_formats_1_and_2_keep_the_sizes_of_their_heads():
    for record in RECORDS[:2]:
        (sizes,) = record.recipe.defaults.head_sizes
        assert sizes.backbones == ["torch_resnet18", "torch_resnet34", "torch_convnext_tiny", "dinov2_small"]
        assert (sizes.settings["TOP_DOWN_PYRAMID_SIZE"], sizes.settings["FPN_CLASSIF_FC_LAYERS_SIZE"]) == (128, 512)
