from pathlib import Path

import pytest

from mrcnn.training import runs
from mrcnn.training.folder import RunFolder


def lay_out(root, *names):
    for name in names:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()


def test_the_last_checkpoint_is_that_of_the_right_run(tmp_path):
    right = "cell20200102T0900/mask_rcnn_cell_10000.h5"
    lay_out(
        tmp_path,
        right,
        "cell20200102T0900/mask_rcnn_cell_9999.h5",
        "cell20200101T0900/mask_rcnn_cell_20000.h5",
        "cell20200103T0900/events.out",
        "cell220200104T0900/mask_rcnn_cell2_0001.h5",
        "cell_old/mask_rcnn_cell_0001.h5",
    )
    assert runs.last_checkpoint(str(tmp_path), "cell") == str(tmp_path / right)
    assert runs.last_checkpoint(str(tmp_path), "cell2").endswith("mask_rcnn_cell2_0001.h5")
    with pytest.raises(FileNotFoundError, match=r"'cel'.*model_dir"):
        runs.last_checkpoint(str(tmp_path), "cel")


@pytest.mark.parametrize(
    ("path", "parsed"),
    [
        ("/a/coco20171029T2315/mask_rcnn_coco_0007.h5", ("20171029T2315", 7)),
        (r"C:\logs\my cells 220171029T2315\mask_rcnn_my cells 2_12345.h5", ("20171029T2315", 12345)),
        ("/a/mask_rcnn_coco_0007.h5", None),
        ("/a/coco20171029T2315/mask_rcnn_best.h5", None),
    ],
)
def test_paths_give_their_run_and_epoch(path, parsed):
    assert runs.parse_checkpoint_path(path) == parsed


def test_a_new_run_never_shares_a_folder_with_anothers_checkpoints(tmp_path):
    first = RunFolder(str(tmp_path), "a")
    lay_out(tmp_path, first.checkpoint_for(1))
    assert RunFolder(str(tmp_path), "a").path > first.path


def test_runs_that_start_in_the_same_minute_claim_different_folders(tmp_path):
    folders = [RunFolder(str(tmp_path), "a") for _ in range(3)]
    lay_out(tmp_path, own := folders[0].file("my_own.csv"))
    for folder in folders:
        folder.claim("a")
    assert str(own.parent) == folders[0].path < folders[1].path < folders[2].path


def test_pruning_spares_later_epochs_and_other_files(tmp_path):
    folder = RunFolder(str(tmp_path), "a")
    lay_out(tmp_path, *map(folder.checkpoint_for, (1, 2, 3, 9)), folder.file("mask_rcnn_a_best.h5"))
    folder.prune(3, 2)
    assert sorted(path.stem[12:] for path in Path(folder.path).iterdir()) == ["0002", "0003", "0009", "best"]


def test_a_new_run_is_the_latest_even_if_the_clock_went_back(tmp_path):
    lay_out(tmp_path, "a29990101T2359/mask_rcnn_a_0001.h5", "a99999999T9999/.claimed", "ab30000101T0000/.claimed")
    folder = RunFolder(str(tmp_path), "a")
    folder.claim("a")
    assert folder.path == str(tmp_path / "a29990102T0000")
