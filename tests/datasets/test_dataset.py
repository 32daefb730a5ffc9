import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mrcnn.datasets.dataset import Dataset, describe_image


@pytest.fixture
def mixed():
    dataset = Dataset()
    dataset.add_class("zoo", 40, "tabby, tabby cat")
    dataset.add_class("farm", 40, "cow")
    dataset.add_class("zoo", "k", "kiwi")
    dataset.add_class("zoo", 40, "a repeat")
    dataset.add_image("farm", "x.1", "photos/a.jpg", width=5)
    dataset.add_image("zoo", 9, None)
    return dataset


def test_prepare_numbers_classes_and_images_across_sources(mixed):
    mixed.prepare()
    assert (mixed.num_classes, mixed.num_images) == (4, 2)
    assert (mixed.class_ids.tolist(), mixed.image_ids.tolist()) == ([0, 1, 2, 3], [0, 1])
    assert mixed.class_names == ["BG", "tabby", "cow", "kiwi"]
    assert mixed.sources == ["", "zoo", "farm"]
    assert mixed.source_class_ids == {"": [0], "zoo": [0, 1, 3], "farm": [0, 2]}
    assert mixed.class_from_source_map == {".0": 0, "zoo.40": 1, "farm.40": 2, "zoo.k": 3}
    assert mixed.image_from_source_map == {"farm.x.1": 0, "zoo.9": 1}
    assert mixed.image_info[0] == {"id": "x.1", "source": "farm", "path": "photos/a.jpg", "width": 5}
    assert (mixed.map_source_class_id("farm.40"), mixed.get_source_class_id(3, "zoo")) == (2, "k")
    assert (mixed.source_image_link(0), mixed.image_reference(0)) == ("photos/a.jpg", "")
    mixed.add_image("zoo", 10, None)
    mixed.prepare()
    assert mixed.image_ids.tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["image_ids", "class_ids", "class_names", "num_classes", "num_images", "sources"])
def test_forgetting_prepare_names_the_call(mixed, name):
    with pytest.raises(AttributeError, match=rf"{name}.*prepare\(\)"):
        getattr(mixed, name)


def test_lookups_before_prepare_name_the_call(mixed):
    with pytest.raises(AttributeError, match=r"prepare\(\)"):
        mixed.map_source_class_id("zoo.40")
    with pytest.raises(KeyError, match=r"prepare\(\)"):
        mixed.source_class_ids["zoo"]


def test_prepared_attributes_can_be_assigned_by_hand(mixed):
    mixed.num_classes, mixed._image_ids = 7, [1]
    mixed.source_class_ids["zoo"] = [0]
    assert (mixed.num_classes, mixed.image_ids, mixed.source_class_ids) == (7, [1], {"zoo": [0]})
    mixed.prepare()
    mixed._image_ids = []
    assert mixed.image_ids == []


def test_mistakes_in_a_subclass_are_not_disguised():
    class Careless(Dataset):
        def __init__(self):
            pass

        @property
        def area(self):
            return self.hieght

    with pytest.raises(AttributeError, match=r"super\(\).__init__\(\)"):
        Careless().add_image("a", 1, None)
    with pytest.raises(AttributeError, match="hieght"):
        _ = Careless().area


def test_copies_and_pickles_before_prepare(mixed):
    for twin in (copy.deepcopy(mixed), pickle.loads(pickle.dumps(mixed))):
        twin.prepare()
        assert twin.num_images == 2


def test_wrong_arguments_are_named(mixed):
    with pytest.warns(UserWarning, match="class_map"):
        mixed.prepare(class_map={1: 2})
    with pytest.raises(ValueError, match="v1_2"):
        mixed.add_class("v1.2", 1, "a")
    with pytest.raises(ValueError, match="'farm', not 'zoo'"):
        mixed.get_source_class_id(2, "zoo")
    with pytest.raises(KeyError, match=r"zoo\.41"):
        mixed.map_source_class_id("zoo.41")
    with pytest.raises(ValueError, match=r"image 1 \(zoo 9\).*load_image"):
        mixed.load_image(1)


def test_default_loaders(tmp_path, caplog):
    Image.new("L", (3, 2), 77).save(tmp_path / "a.png")
    dataset = Dataset()
    dataset.add_image("s", 0, tmp_path / "a.png")
    assert dataset.load_image(0).tolist() == [[[77] * 3] * 3] * 2
    masks, class_ids = dataset.load_mask(0)
    assert (masks.shape, class_ids.shape, class_ids.dtype) == ((0, 0, 0), (0,), np.int32)
    assert "no load_mask" in caplog.text


def test_describe_image_is_short_and_never_fails(mixed):
    mixed.add_image("zoo", 2, Path("deep/" * 200, "b.jpg"))
    mixed.add_image("zoo", 3, np.zeros((50, 50)))
    assert describe_image(mixed, np.int64(0)) == "image 0 (photos/a.jpg)"
    assert describe_image(mixed, 2).endswith("b.jpg)")
    assert len(describe_image(mixed, 2)) < 100
    assert describe_image(mixed, 3) == "image 3 (zoo 3)"
    assert describe_image(mixed, 99) == describe_image(None, 99) == "image 99"
