"""Masks in the alpha channel, under a palette or an inverting table, and photos and masks that cannot be read."""

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from mrcnn import datasets
from tests.datasets import exports, tool_exports
from tests.datasets.exports import mask_of, scenes, write
from tests.datasets.reading import PHOTO, assert_objects, details, read

LEFT, RIGHT = mask_of((3, 5, 20, 30)), mask_of((30, 10, 60, 22))
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


def layer(inside, outside, mask):
    return np.where(mask[..., None], inside, outside).astype(np.uint8)


def in_alpha(inside, outside):
    return lambda path, mask: Image.fromarray(layer(inside, outside, mask)).save(path.with_suffix(".png"))


def soft_edged(path, mask):
    alpha = np.where(mask, 255, cv2.blur(mask * np.uint8(255), (3, 3))).astype(np.uint8)
    Image.fromarray(np.dstack([np.zeros_like(PHOTO), alpha])).save(path.with_suffix(".png"))


def cut_from_a_photo(path, mask):
    colours = np.random.default_rng(0).integers(90, 110, (*mask.shape, 3), np.uint8)
    Image.fromarray(np.dstack([colours, mask * np.uint8(255)])).save(path.with_suffix(".png"))


def deep_alpha(path, mask):
    cv2.imwrite(str(path.with_suffix(".png")), np.dstack([mask * 0, mask * 0, mask * 0, mask * 9]).astype(np.uint16))


def paletted(inside, outside, palette, suffix=".png", **options):
    def save(path, mask):
        picture = Image.fromarray(layer([inside], [outside], mask)[..., 0])
        picture.putpalette(list(palette))
        picture.save(path.with_suffix(suffix), **options)

    return save


def white_is_zero(stored, **options):
    return lambda path, mask: tifffile.imwrite(
        path.with_suffix(".tif"), stored(mask), photometric="miniswhite", metadata=None, **options
    )


INVERTING = np.arange(255, -1, -1).repeat(3).tolist()
WAYS = {
    "white with alpha": in_alpha((255, 255, 255, 255), (255, 255, 255, 0)),
    "black on clear white": in_alpha((0, 0, 0, 255), (255, 255, 255, 0)),
    "translucent red": in_alpha((255, 0, 0, 90), (0, 0, 0, 0)),
    "grey with alpha": in_alpha((0, 255), (0, 0)),
    "opaque": in_alpha((255, 255, 255, 255), (0, 0, 0, 255)),
    "cut out of black": in_alpha((255, 255, 255, 0), (0, 0, 0, 255)),
    "black on white": in_alpha((0, 0, 0), (255, 255, 255)),
    "soft edges": soft_edged,
    "cut from a photo": cut_from_a_photo,
    "16-bit alpha": deep_alpha,
    "inverting palette": paletted(255, 0, INVERTING),
    "inverting palette in a BMP": paletted(255, 0, INVERTING, ".bmp"),
    "reordered palette": paletted(0, 1, [255, 255, 255, 0, 0, 0]),
    "dark object in a palette": paletted(1, 0, [255, 255, 255, 0, 0, 0]),
    "clear palette entry": paletted(0, 1, [0, 0, 0, 9, 9, 9], transparency=1),
    "ImageJ": white_is_zero(lambda mask: mask * np.uint8(255), description="ImageJ=1.53t\n"),
    "16-bit ImageJ": white_is_zero(lambda mask: mask * np.uint16(700), description="ImageJ=1.53t\n"),
    "one bit": white_is_zero(lambda mask: mask),
    "one bit, stored inverted": white_is_zero(lambda mask: ~mask),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_objects_are_found_however_they_are_shown(tmp_path, way):
    for photo, mask_file, mask in [
        ("each/a/images/a.png", "each/a/masks/1", LEFT),
        ("each/a/images/a.png", "each/a/masks/2", RIGHT),
        ("folders/images/a.png", "folders/masks/a", LEFT | RIGHT),
        ("beside/a.png", "beside/a_mask", LEFT | RIGHT),
    ]:
        write(tmp_path / photo, PHOTO)
        (tmp_path / mask_file).parent.mkdir(exist_ok=True)
        WAYS[way](tmp_path / mask_file, mask)
    for layout in ("each", "folders", "beside"):
        assert_objects(read(tmp_path / layout), [(None, LEFT), (None, RIGHT)])


@pytest.mark.parametrize("background", [(255, 255, 255, 0), (255, 255, 255, 255), (0, 0, 0, 0)])
@pytest.mark.parametrize("first", [(0, 0, 200, 255), (0, 0, 0, 255)])
def test_coloured_objects_on_a_clear_or_a_white_ground(tmp_path, background, first):
    write(tmp_path / "images/a.png", PHOTO)
    write(tmp_path / "masks/a.png", layer(first, layer((200, 0, 0, 255), background, RIGHT), LEFT))
    masks = read(tmp_path).load_mask(0)[0]
    assert sorted(masks.sum((0, 1))) == sorted([LEFT.sum(), RIGHT.sum()])


def test_white_cells_that_fill_the_picture_are_no_background(tmp_path):
    cells = np.full(LEFT.shape, 255, np.uint8)
    cells[20], cells[:, 30] = 0, 0
    write(tmp_path / "images/a.png", PHOTO)
    write(tmp_path / "masks/a.png", cells)
    assert read(tmp_path).load_mask(0)[0].sum((0, 1)).tolist() == [20 * 30, 20 * 33, 19 * 30, 19 * 33]


def test_an_inverted_stack_from_imagej(tmp_path):
    for folder, planes in {"images": PHOTO.transpose(2, 0, 1)[:2], "masks": np.uint8([LEFT, RIGHT]) * 255}.items():
        (tmp_path / folder).mkdir()
        description = "ImageJ=1.53t\nimages=2\nslices=2\n"
        tifffile.imwrite(
            tmp_path / folder / "a.tif", planes, photometric="miniswhite", description=description, metadata=None
        )
    assert_objects(read(tmp_path), [(None, RIGHT)], image_id=1)


@pytest.mark.parametrize("table", ["Pixel Value, Class\n0, background\n2, cap\n7, stem, long\n", "x\r\n\r\n{}"])
def test_roboflows_table_names_the_values(tmp_path, table):
    write(tmp_path / "train/a_jpg.rf.0f.jpg", PHOTO)
    write(tmp_path / "train/a_jpg.rf.0f_mask.png", np.uint8(7 * LEFT + 2 * RIGHT))
    write(tmp_path / "train/_classes.csv", table.format('Class;Seen;"Pixel Value"\r\nstem, long;x;7\r\n;\r\ncap;;2'))
    assert_objects(read(tmp_path), [("stem, long", LEFT), ("cap", RIGHT)])
    write(tmp_path / "train/_classes.csv", "Pixel Value, Class\n2, cap\n2, stem\n")
    with pytest.raises(ValueError, match=r"_classes\.csv: line 3: the value 2 has a class already"):
        read(tmp_path)


def test_label_studios_brush_pictures_give_way_to_its_json(tmp_path):
    exports.write_photos(tmp_path / "images", scenes(0))
    write(tmp_path / "masks/task-7-annotation-9-by-me@lab.org-tag-bolt-0.png", LEFT * np.uint8(255))
    with pytest.raises(ValueError, match=r"Label Studio's picture of a brush region.*export JSON"):
        read(tmp_path)
    tool_exports.label_studio(tmp_path / "tool", "x", scenes(0))
    next(tmp_path.glob("tool/**/*.json")).rename(tmp_path / "export.json")
    for file in list(tmp_path.glob("tool/**/*.png")):
        file.unlink()
    assert exports.contents_of(read(tmp_path)) == scenes(0)


@pytest.mark.parametrize("writer", [exports.coco, exports.labelme, exports.yolo, exports.voc, exports.label_images])
def test_a_heic_photo_is_named_and_its_copy_is_found(tmp_path, writer):
    writer(tmp_path, "train", scenes(0))
    photo = next(x for x in tmp_path.rglob("фото 0-1.png") if "Segmentation" not in str(x))
    pixels = photo.read_bytes()
    photo.unlink()
    photo.with_suffix(".HEIC").write_bytes(HEIC)
    for file in tmp_path.rglob("*.json"):
        file.write_text(file.read_text("utf-8").replace("0-1.png", "0-1.HEIC").replace("0-1.PNG", "0-1.HEIC"), "utf-8")
    (detail,) = details(read(tmp_path), "unreadable")
    assert "0-1.HEIC is a HEIC photo" in detail
    photo.write_bytes(pixels)
    assert exports.contents_of(read(tmp_path)) == scenes(0)


def test_labels_whose_photos_are_all_heic(tmp_path):
    write(tmp_path / "labels/a.txt", "0 .5 .5 .2 .2")
    write(tmp_path / "images/a.heic", "").write_bytes(HEIC)
    with pytest.raises(ValueError, match=r"a\.heic is a HEIC photo.*JPEG"):
        datasets.load(tmp_path)
