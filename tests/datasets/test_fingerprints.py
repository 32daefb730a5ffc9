"""Which images a model has seen, whatever became of their files."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from mrcnn import datasets
from mrcnn.datasets import Dataset, Shapes, fingerprints, seen_images


def saved(folder, pictures, **options):
    """A dataset of these pictures, by their file names."""
    folder.mkdir()
    dataset = Dataset()
    for name, pixels in pictures.items():
        if name.endswith(".tif"):
            tifffile.imwrite(folder / name, pixels)
        else:
            Image.fromarray(pixels).save(folder / name, **options)
        dataset.add_image("own", name, str(folder / name))
    dataset.prepare()
    return dataset


def shapes(seed):
    return Shapes([seed], 160).load_image(0)


def dim_cells(seed):
    """Two faint spots and some noise, under lighting that is the same in every image."""
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:256, :256]
    pixels = 30 - np.hypot(y - 128, x - 128) / 12 + rng.normal(0, 1.5, y.shape)
    for row, column in rng.uniform(20, 236, (2, 2)):
        pixels += 40 * np.exp(-((y - row) ** 2 + (x - column) ** 2) / 30)
    return pixels.astype(np.uint8)


def conveyor(seed):
    """One small part in front of a busy background that never changes."""
    pixels = cv2.resize(np.random.default_rng(0).integers(40, 160, (12, 16), np.uint8), (640, 480))
    return cv2.circle(pixels, (60 + 45 * seed, 100 + 25 * seed), 9, 255, -1)


def test_images_without_files_are_recognised():
    assert seen_images(Shapes(range(8, 20)), fingerprints(Shapes(range(10)))) == [0, 1]
    assert seen_images(Shapes(range(3)), []) == seen_images(Shapes([]), fingerprints(Shapes([1]))) == []


@pytest.mark.parametrize("picture", [shapes, dim_cells, conveyor])
@pytest.mark.parametrize(("before", "after"), [("tif", "png"), ("png", "jpg"), ("jpg", "jpg")])
def test_renamed_copies_are_seen_and_other_pictures_under_the_old_names_are_not(tmp_path, picture, before, after):
    trained = saved(tmp_path / "a", {f"{n}.{before}": picture(n) for n in range(5)}, quality=92)
    others = {f"{n}.{after}": picture(5 + n) for n in range(5)}
    copies = {f"copy {n}.{after}": trained.load_image(n) for n in range(5)}
    assert seen_images(saved(tmp_path / "b", others | copies), fingerprints(trained)) == [5, 6, 7, 8, 9]


def test_an_exported_view_of_a_deep_image_is_seen(tmp_path):
    deep = {f"well{n}.tif": dim_cells(n).astype(np.uint16) * 37 for n in range(6)}
    stored = fingerprints(whole := saved(tmp_path / "a", deep))[:3]
    whole.load_mask = lambda image_id: (np.ones((256, 256, 1), bool), np.ones(1, np.int32))
    whole.add_class("own", 1, "cell")
    whole.prepare()
    datasets.write(whole, tmp_path / "b", "labelme")
    assert seen_images(datasets.load(tmp_path / "b"), stored) == [0, 1, 2]


def test_roboflows_copies_are_seen_and_another_projects_namesakes_are_not(tmp_path):
    stored = fingerprints(saved(tmp_path / "a", {f"{n}_png.rf.{n:032x}.jpg": shapes(n) for n in range(4)}))
    copies = [shapes(0)[:, ::-1], np.rot90(shapes(1)) // 2, shapes(2)[::-1], shapes(3)[40:, 30:], shapes(4)]
    names = [f"{n}_png.rf.{n + 9:032x}.jpg" for n in range(5)]
    assert seen_images(saved(tmp_path / "b", dict(zip(names, copies, strict=True))), stored) == [0, 1, 2, 3]
    assert seen_images(saved(tmp_path / "c", {name: shapes(20 + n) for n, name in enumerate(names)}), stored) == []


def test_an_unreadable_image_keeps_its_place_and_is_not_seen(tmp_path):
    dataset = saved(tmp_path / "a", {"a.png": shapes(0), "b.png": shapes(1)})
    (tmp_path / "a/a.png").write_bytes(b"cut off")
    assert fingerprints(dataset)[0] == ""
    assert seen_images(dataset, fingerprints(dataset)) == [1]
