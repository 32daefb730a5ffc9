import pytest

from mrcnn.io.files import atomic_path


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    target = tmp_path / "metrics.json"
    target.write_text("old")

    def fail_halfway():
        with atomic_path(target) as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_halfway()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("metrics.json", "old")]


def test_the_new_content_appears_only_at_the_end(tmp_path):
    target = tmp_path / "new" / "mask_rcnn_a_0001.h5"
    with atomic_path(target) as scratch:
        scratch.write_text("whole")
        assert list(tmp_path.rglob("mask_rcnn*")) == []
    assert target.read_text() == "whole"
