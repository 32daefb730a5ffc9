"""Each format of run.json, as its release wrote it. Never write these files again: add a folder for a new format."""

from pathlib import Path

from mrcnn.training.run_record import FORMAT_VERSION, read_record

RECORDS = [read_record(Path(__file__).with_name("stored") / f"record{n}") for n in range(1, FORMAT_VERSION + 1)]


def test_every_format_gives_its_runs_arguments_and_split():
    for record in RECORDS:
        assert (record.weights, record.size, record.epochs, record.finished_epochs) == ("none", 64, 1, 1)
        assert [len(record.split[side]) for side in ("train", "val")] == [4, 2]


def test_a_run_of_format_1_goes_on_mirroring_and_keeps_its_photos_without_labels():
    assert (RECORDS[0].mirrors, RECORDS[0].data_options()["unlabelled"]) == (True, "background")


def test_a_run_of_format_2_keeps_its_patience_its_flips_and_its_samples():
    assert (RECORDS[1].patience, RECORDS[1].flips, len(RECORDS[1].samples)) == (3, "both", 6)
