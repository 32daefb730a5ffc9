"""TIFF files of several channels and planes."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from PIL import Image
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as ImageFileDirectory

from mrcnn import datasets
from mrcnn.io.calibration import read_calibration
from mrcnn.io.stacks import describe_stack
from tests.datasets import exports
from tests.datasets.exports import HEIGHT, WIDTH, mask_of, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*leave something open")


def array(*shape, dtype=np.uint16):
    return np.random.default_rng(0).integers(0, 250, (*shape, HEIGHT, WIDTH)).astype(dtype)


@pytest.mark.parametrize("channels", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("how", [{"imagej": True}, {"ome": True}, {"compression": "zlib"}, {"byteorder": ">"}])
def test_channels_stay_channels(tmp_path, channels, dtype, how):
    pixels = array(channels, dtype=dtype)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", metadata={"axes": "CYX"}, **how)
    np.testing.assert_array_equal(datasets.read_image(tmp_path / "a.tif"), pixels.transpose(1, 2, 0), strict=True)


@pytest.mark.parametrize("channels", [2, 4])
def test_samples_that_are_not_colours_are_all_kept(tmp_path, channels):
    pixels = array(channels).transpose(1, 2, 0)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", planarconfig="contig")
    np.testing.assert_array_equal(datasets.read_image(tmp_path / "a.tif"), pixels)


@pytest.mark.parametrize(
    "how", [{"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True, "compression": "zlib"}]
)
def test_slices_and_time_points_are_images(tmp_path, how):
    pixels, file = array(2, 3, 4), tmp_path / "a.tif"
    tifffile.imwrite(file, pixels, photometric="minisblack", metadata={"axes": "TZCYX"}, **how)
    stack = describe_stack(file)
    assert (stack.images, stack.channels, stack.page_at(z=3, t=0)) == (6, 4, None)
    for t, z in np.ndindex(2, 3):
        found = datasets.read_image(file, page=stack.page_at(z, t))
        np.testing.assert_array_equal(found, pixels[t, z].transpose(1, 2, 0))
    with pytest.raises(OSError, match=r"a\.tif is a stack of 6 images \(2 along T and 3 along Z\)"):
        datasets.read_image(file)
    with pytest.raises(OSError, match="pages 0 to 5, and not 6"):
        datasets.read_image(file, page=6)


def test_channels_may_come_before_slices(tmp_path):
    pixels = array(2, 3)
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="minisblack", metadata={"axes": "CZYX"}, ome=True)
    np.testing.assert_array_equal(datasets.read_image(tmp_path / "a.tif", page=2), pixels[:, 2].transpose(1, 2, 0))


def save_with_pillow(file, pixels):
    first, *others = map(Image.fromarray, pixels)
    first.save(file, save_all=True, append_images=others, compression="tiff_lzw")


def save_one_by_one(file, pixels):
    for page in pixels:
        tifffile.imwrite(file, page, append=True)


@pytest.mark.parametrize("save", [tifffile.imwrite, save_with_pillow, save_one_by_one])
def test_pages_that_the_file_does_not_explain(tmp_path, save):
    save(file := tmp_path / "a.tif", pixels := array(5))
    with pytest.warns(UserWarning, match=r"a\.tif does not say.*--stack"):
        datasets.read_image(file)
    np.testing.assert_array_equal(datasets.read_image(file, stack="channels"), pixels.transpose(1, 2, 0))
    np.testing.assert_array_equal(datasets.read_image(file, stack="images", page=3), np.dstack([pixels[3]] * 3))


def test_pages_in_colour_are_images(tmp_path):
    save_with_pillow(tmp_path / "a.tif", pixels := array(2, 3, dtype=np.uint8).transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(datasets.read_image(tmp_path / "a.tif", page=1), pixels[1])


def test_a_stack_of_masks_labels_each_plane(tmp_path):
    boxes = [(z, 2, 30, 20 + z) for z in range(5)]
    tifffile.imwrite(tmp_path / "a.tif", pixels := array(5))
    tifffile.imwrite(tmp_path / "a_masks.tif", np.stack([mask_of(box) * np.uint16(300) for box in boxes]))
    dataset = datasets.load(tmp_path)
    assert dataset.num_images == 5
    for z, box in enumerate(boxes):
        np.testing.assert_array_equal(dataset.load_image(z)[..., 0], pixels[z])
        np.testing.assert_array_equal(dataset.load_mask(z)[0][..., 0], mask_of(box))
    tifffile.imwrite(tmp_path / "a.tif", array(6))
    with pytest.raises(ValueError, match=r"a_masks\.tif: it has 5 planes, and a\.tif has 6"):
        datasets.load(tmp_path)


def test_labels_of_one_plane_on_a_stack(tmp_path):
    document = exports.coco_document({"a": [("bolt", (2, 2, 9, 9))]})
    document["images"][0]["file_name"] = "a.tif"
    write(tmp_path / "labels.json", document)
    tifffile.imwrite(tmp_path / "a.tif", array(5))
    with pytest.warns(UserWarning, match="do not say what their pages are.*--stack"):
        datasets.load(tmp_path)
    assert datasets.load(tmp_path, stack="channels").load_image(0).shape == (HEIGHT, WIDTH, 5)
    tifffile.imwrite(tmp_path / "a.tif", array(5), imagej=True, metadata={"axes": "ZYX"})
    with pytest.raises(ValueError, match=r"name no plane: a\.tif \(5 planes\)"):
        datasets.load(tmp_path)


def test_masks_may_have_their_axes_in_another_order(tmp_path):
    pixels = np.arange(1, 7, dtype=np.uint8).reshape(2, 3, 1, 1) * np.ones((HEIGHT, WIDTH), np.uint8)
    masks = (np.arange(WIDTH) < pixels).astype(np.uint8)  # as wide as their plane is bright
    for name, values, axes in [("a.tif", pixels, "TZYX"), ("a_masks.tif", masks.swapaxes(0, 1), "ZTYX")]:
        tifffile.imwrite(tmp_path / name, values, ome=True, photometric="minisblack", metadata={"axes": axes})
    dataset = datasets.load(tmp_path, masks="_masks")
    found = [(dataset.load_image(each).max(), dataset.load_boxes(each)[0][0, 3]) for each in dataset.image_ids]
    assert sorted(found) == [(n, n) for n in range(1, 7)]


def test_the_user_may_call_imagejs_slices_channels(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", pixels := array(3), imagej=True, metadata={"axes": "ZYX"})
    np.testing.assert_array_equal(datasets.read_image(tmp_path / "a.tif", stack="channels"), pixels.transpose(1, 2, 0))


OME = """<OME><Image><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="64" SizeY="40" SizeC="1" SizeT="1"
SizeZ="2000000000"><TiffData/></Pixels></Image></OME>"""


@pytest.mark.parametrize("description", ['{"shape": [1000000000, 40, 64], "axes": "ZYX"}', OME])
def test_a_header_that_claims_too_many_pages_is_refused(tmp_path, description):
    tifffile.imwrite(tmp_path / "a.tif", array(), description=description, metadata=None)
    with pytest.raises(OSError, match=r"a\.tif has .* pages, and the limit is 100,000"):
        describe_stack(tmp_path / "a.tif")


@pytest.mark.parametrize(
    "how", [{"imagej": True, "metadata": {"axes": "CYX"}}, {"compression": "zlib", "metadata": None}]
)
def test_a_file_that_is_cut_off_does_not_pass_for_one_of_fewer_channels(tmp_path, how):
    tifffile.imwrite(tmp_path / "a.tif", array(4), photometric="minisblack", **how)
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        third = min(tiff.pages[2].offset, tiff.pages[2].dataoffsets[0])
    (tmp_path / "cut.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:third])
    with pytest.raises(OSError, match=r"cut\.tif: it ends before its last page"):
        datasets.read_image(tmp_path / "cut.tif")


def save_as_ome(file, pixels, **how):
    tifffile.imwrite(file, pixels, ome=True, compression="zlib", metadata={"axes": "TYX"}, **how)


def save_as_series(file, pixels):
    with tifffile.TiffWriter(file) as writer:
        for page in pixels:
            writer.write(page)


def save_big_and_tiled(file, pixels):
    save_as_ome(file, pixels, bigtiff=True, byteorder=">", tile=(16, 16))


@pytest.mark.parametrize("save", [save_as_ome, save_as_series, save_with_pillow, save_big_and_tiled])
def test_a_plane_is_read_without_the_other_planes_directories(tmp_path, monkeypatch, save):
    save(file := tmp_path / "a.tif", pixels := array(260)[:, :20, :20])
    describe_stack(file, "images"), read_calibration(file, "images")
    parsed = []
    for kind, name in [(tifffile.TiffPage, "__init__"), (tifffile.TiffFrame, "__init__"), (ImageFileDirectory, "load")]:
        original = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, call=original, **k: parsed.append(1) or call(*a, **k))
    np.testing.assert_array_equal(datasets.read_image(file, page=259, stack="images")[..., 0], pixels[259])
    assert read_calibration(file, "images").layout.images == 260
    assert len(parsed) < 10


@pytest.mark.parametrize("how", [{"tile": (16, 32)}, {"rowsperstrip": 7, "byteorder": ">", "predictor": True}])
def test_pillow_decodes_the_strips_or_tiles_that_tifffile_cannot(tmp_path, monkeypatch, how):
    save_as_ome(tmp_path / "a.tif", pixels := array(3), photometric="minisblack", **how)
    monkeypatch.setattr("mrcnn.io.tiff_pages.can_decode", lambda page: False)
    np.testing.assert_array_equal(datasets.read_image(tmp_path / "a.tif", page=2)[..., 0], pixels[2])


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="It counts the open files as Linux lists them.")
def test_threads_share_a_stack_and_leave_no_file_open(tmp_path):
    save_as_ome(file := tmp_path / "a.tif", pixels := array(40))
    with ThreadPoolExecutor(4) as threads:
        planes = list(threads.map(lambda page: datasets.read_image(file, page=page)[..., 0], range(40)))
    np.testing.assert_array_equal(planes, pixels)
    assert str(file) not in [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]


def test_a_stack_that_is_written_again_is_parsed_again(tmp_path):
    file, pixels = tmp_path / "a.tif", array(5)
    for axes, images in [("TYX", 5), ("CYX", 1)]:
        tifffile.imwrite(file, pixels, metadata={"axes": axes})
        os.utime(file, (0, 0))
        assert describe_stack(file).images == images


@pytest.mark.parametrize(
    ("how", "micrometres"),
    [
        ({"resolution": (1200, 1200), "resolutionunit": "INCH"}, None),
        ({"resolution": (437, 437), "resolutionunit": "INCH"}, None),
        ({"resolution": (236, 236), "resolutionunit": "CENTIMETER"}, None),
        ({"resolution": (1890, 1890), "resolutionunit": "CENTIMETER"}, None),
        ({"resolution": (25000, 25000), "resolutionunit": "CENTIMETER"}, 0.4),
        ({"imagej": True, "resolution": (1200, 1200), "metadata": {"unit": "inch"}}, None),
        ({"imagej": True, "resolution": (127, 127), "metadata": {"unit": "inch"}}, 200),
        ({"imagej": True, "resolution": (80, 80), "metadata": {"unit": "cm"}}, 125),
    ],
)
def test_a_resolution_for_printing_is_no_pixel_size(tmp_path, how, micrometres):
    tifffile.imwrite(tmp_path / "a.tif", array(), **how)
    size = read_calibration(tmp_path / "a.tif").pixel_size(None)
    assert (size and size.x) == pytest.approx(micrometres)
