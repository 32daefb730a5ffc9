import io
import struct

import lmdb
import numpy as np
import pytest
from PIL import Image

from mrcnn import datasets
from mrcnn.datasets.formats.leveldb import LevelDb
from mrcnn.loader.example import ExampleSource
from mrcnn.loader.workers import WorkerPool
from tests.support import SHARED, tiny_config

RGB = np.random.default_rng(0).integers(0, 256, (4, 21, 28, 3), np.uint8)


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def datum(shape=(), data=b"", label=0, floats=(), encoded=False):
    """Protobuf's wire format, with the field numbers of caffe.proto."""
    numbers = [*enumerate(shape, 1), (5, label), (7, encoded)]
    message = b"".join(bytes([field << 3]) + varint(value) for field, value in numbers)
    return message + b"\x22" + varint(len(data)) + data + b"".join(b"\x35" + struct.pack("<f", x) for x in floats)


def records():
    planes = RGB[..., ::-1].transpose(0, 3, 1, 2)
    Image.fromarray(RGB[1]).save(png := io.BytesIO(), "PNG")
    return [
        datum((3, 21, 28), planes[0].tobytes(), label=300),
        datum(data=png.getvalue(), encoded=True),
        datum((3, 21, 28), floats=planes[2].ravel().tolist()),
        datum((3, 21, 28), planes[3].tobytes(), floats=[0.25, -7]),
    ]


def write_lmdb(folder, values):
    with lmdb.open(str(folder)) as environment, environment.begin(write=True) as transaction:
        for index, value in enumerate(values):
            transaction.put(b"%08d" % index, value)


def write_leveldb(folder, values):
    with pytest.importorskip("plyvel").DB(str(folder), create_if_missing=True) as database:
        for index, value in enumerate(values):
            database.put(b"%08d" % index, value)
            if index == 1:
                database.compact_range()


def snapshot(folder):
    return {file.name: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.iterdir()}


@pytest.fixture(params=[write_lmdb, write_leveldb])
def write(request):
    return request.param


def test_every_kind_of_datum_reads_back_and_nothing_is_changed(tmp_path, write):
    write(tmp_path, records())
    before, dataset = snapshot(tmp_path), datasets.load(tmp_path)
    np.testing.assert_array_equal([dataset.load_image(image_id) for image_id in dataset.image_ids], RGB)
    assert [info["label"] for info in dataset.image_info] == [300, 0, 0, 0]
    assert [info["float_data"].tolist() for info in dataset.image_info] == [[], [], [], [0.25, -7]]
    assert datasets.load(tmp_path, "val").num_images == 1
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_processes_read_a_subclass_together(tmp_path, write, method):
    class Labelled(datasets.CaffeDataset):
        def load_mask(self, image_id):
            return np.ones((21, 28, 1), bool), [1]

    write(tmp_path, records())
    dataset, config = Labelled(tmp_path), tiny_config(DATA_START_METHOD=method)
    dataset.add_class("caffe", 1, "road")
    dataset.prepare()
    pool = WorkerPool([source := ExampleSource(dataset, config, 0)], 2, config)
    try:
        for draw, future in enumerate([pool.submit(source, draw) for draw in range(8)]):
            np.testing.assert_array_equal(future.result().image, source.example(draw).image)
    finally:
        pool.close()


@pytest.mark.parametrize("compression", ["snappy", None])
def test_a_leveldb_with_a_history_reads_as_the_library_reads_it(tmp_path, compression):
    plyvel, rng = pytest.importorskip("plyvel"), np.random.default_rng(0)
    for _ in range(4):
        with plyvel.DB(str(tmp_path), create_if_missing=True, write_buffer_size=2**16, compression=compression) as db:
            for _ in range(500):
                key, size = b"key%d" % rng.integers(400), rng.choice([0, 20, 900, 70_000], p=[0.1, 0.5, 0.38, 0.02])
                if rng.random() < 0.2:
                    db.delete(key)
                else:
                    db.put(key, rng.integers(0, 2, size, np.uint8).tobytes())
            want = list(db)
        assert list(LevelDb(tmp_path).items()) == want
    assert len(list(tmp_path.glob("*.ldb"))) > 1


def test_damage_is_an_error_and_not_a_crash_or_a_wrong_image(tmp_path, write):
    write(tmp_path / "other", [b"\xff not a datum"])
    with pytest.raises(OSError, match=r"Cannot read the database .*other"):
        datasets.load(tmp_path / "other")
    write(tmp_path / "cut", records())
    file = next(x for x in (tmp_path / "cut").iterdir() if x.name == "data.mdb" or x.suffix == ".ldb")
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(OSError, match="is cut off"):
        datasets.load(tmp_path / "cut")


def test_a_flipped_bit_in_a_leveldb_is_noticed(tmp_path):
    write_leveldb(tmp_path, records())
    data = bytearray((table := next(tmp_path.glob("*.ldb"))).read_bytes())
    data[500] ^= 1
    table.write_bytes(data)
    with pytest.raises(OSError, match=f"checksum in {table.name}"):
        datasets.load(tmp_path)


@pytest.mark.shared
def test_a_database_from_caffe_holds_its_source_photos():
    root = SHARED / "data/caffe/caffestart"
    dataset, labels = datasets.load(root), dict(x.split() for x in (root / "test_files.txt").read_text().splitlines())
    assert dataset.num_images == 8
    for image_id, info in enumerate(dataset.image_info):
        name = info["id"].partition("_")[2]
        source = Image.open(root / "test_raw_img" / name).convert("RGB").resize((256, 256), Image.BILINEAR)
        assert np.abs(dataset.load_image(image_id) - np.asarray(source, float)).mean() < 8
        assert info["label"] == int(labels[name])
