import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage import draw, measure

from mrcnn import Detections, datasets
from mrcnn.drawing.detections import draw_detections
from mrcnn.io.calibration import as_pixel_size, read_calibration
from mrcnn.structures.boxes import extract_bboxes


def outputs(masks):
    count = masks.shape[2]
    return {"rois": extract_bboxes(masks), "class_ids": np.ones(count, int), "scores": np.ones(count), "masks": masks}


def found_in(image, masks, **more):
    return Detections(image, outputs(np.dstack(masks)), ["BG", "cell"], **more)


def ellipse(size, *arguments, **options):
    mask = np.zeros(size, bool)
    mask[draw.ellipse(*arguments, shape=size, **options)] = True
    return mask


def test_measurements_equal_scikit_images_on_the_whole_label_image():
    image = np.random.default_rng(0).integers(0, 2**16, (60, 90, 5), np.uint16)
    masks = [ellipse((60, 90), *each, rotation=0.5) for each in [(20, 20, 8, 15), (55, 50, 9, 9), (20, 70, 3, 2)]]
    found = found_in(image, masks)
    got, regions = found.measure(), measure.regionprops(found.label_image(), image)
    assert got["touches_border"].tolist() == [False, True, False]
    for row, region in enumerate(regions):
        want = {"area": masks[row].sum(), "centroid_y": region.centroid[0], "centroid_x": region.centroid[1]}
        want |= {"perimeter": region.perimeter, "eccentricity": region.eccentricity}
        want |= {"major_axis_length": region.axis_major_length, "minor_axis_length": region.axis_minor_length}
        want |= {f"mean_intensity_{n + 1}": image[masks[row], n].mean() for n in range(5)}
        assert {name: got[name][row] for name in got if name != "touches_border"} == pytest.approx(want)


@pytest.mark.parametrize("size", [(0.5, 0.5), (0.25, 0.5), (0.6, 0.2)])
def test_an_ellipse_has_its_real_size_whatever_the_pixels_shape(size):
    y, x = np.mgrid[:400, :400] * np.reshape(size[::-1], (2, 1, 1)) - 40
    along, across = x * np.cos(0.4) + y * np.sin(0.4), y * np.cos(0.4) - x * np.sin(0.4)
    got = found_in(np.zeros((400, 400)), [(along / 30) ** 2 + (across / 18) ** 2 <= 1]).measure(size)
    want = {"area_um2": np.pi * 30 * 18, "major_axis_length_um": 60, "minor_axis_length_um": 36, "eccentricity": 0.8}
    want |= {"centroid_x_um": 40, "centroid_y_um": 40}
    assert {name: got[name][0] for name in want} == pytest.approx(want, rel=0.005)
    in_square_pixels = measure.perimeter(ellipse((400, 400), 200, 200, 18 * 4, 30 * 4, rotation=0.4)) / 4
    assert got["perimeter_um"][0] == pytest.approx(in_square_pixels, rel=0.02)


def test_overlapping_empty_and_tiny_masks():
    masks = np.zeros((4, 8, 8), bool)
    masks[0, 2:4, 2:4] = masks[2, 1:6, 1:6] = masks[3, 7, 7] = True
    image = np.full((8, 8), 0.25, np.float32)
    image[2, 2] = np.nan
    found = found_in(image, masks)
    assert np.bincount(found.label_image().ravel()).tolist() == [38, 4, 0, 21, 1]
    got = found.measure("1x2mm")
    assert got["area_mm2"].tolist() == [8, 0, 50, 2]
    assert got["touches_border"].tolist() == [False, False, False, True]
    np.testing.assert_equal(got["mean_intensity_1"], [0.25, np.nan, 0.25, 0.25])
    assert {name: len(values) for name, values in found[:0].measure("1x2mm").items()} == dict.fromkeys(got, 0)


def ome(**metadata):
    return {"ome": True, "metadata": metadata}


def imagej(resolution, **metadata):
    return {"imagej": True, "resolution": resolution, "metadata": metadata}


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, None),
        (imagej((2, 4), unit="micron"), (0.5, 0.25)),
        (imagej((2, 2), unit="\\u00B5m"), (0.5, 0.5)),
        (imagej((1, 1), unit="mm"), (1000, 1000)),
        (imagej((0.1, 2), unit="nm", yunit="um"), (0.01, 0.5)),
        (imagej((2, 2), unit="pixel"), None),
        (imagej((72, 72), unit="inch"), None),
        (ome(PhysicalSizeX=0.3, PhysicalSizeY=0.4), (0.3, 0.4)),
        (ome(PhysicalSizeX=65, PhysicalSizeXUnit="nm", PhysicalSizeY=0.065, PhysicalSizeYUnit="µm"), (0.065, 0.065)),
        (ome(PhysicalSizeX=5, PhysicalSizeXUnit="Å", PhysicalSizeY=5, PhysicalSizeYUnit="Å"), (0.0005, 0.0005)),
        (imagej((1, 1), unit="\\u00C5"), (0.0001, 0.0001)),
        (ome(), None),
        ({"resolution": (20000, 10000), "resolutionunit": "CENTIMETER"}, (0.5, 1)),
        ({"resolution": (20000, 10000), "resolutionunit": 3, "extratags": [(274, "H", 1, 6, True)]}, (1, 0.5)),
        ({"resolution": (2540, 2540), "resolutionunit": "INCH"}, None),
        ({"resolution": (300, 300), "resolutionunit": "INCH"}, None),
        ({"resolution": (37.8, 37.8), "resolutionunit": "CENTIMETER"}, None),
        ({"resolution": (5, 5), "resolutionunit": "NONE"}, None),
    ],
)
def test_a_grey_tiffs_own_pixel_size_is_used(tmp_path, options, size):
    tifffile.imwrite(path := tmp_path / "a.tif", np.full((8, 8), 40_000, np.uint16), **options)
    got = found_in(datasets.read_image(path), [np.ones((8, 8), bool)], path=str(path)).measure()
    assert {name: got[name][0] for name in got if "intensity" in name} == {"mean_intensity_1": 40_000}
    real = [got[name][0] / 3.5 for name in ("centroid_x_um", "centroid_y_um") if name in got]
    assert real == pytest.approx(list(size or ()))


FIRE = (np.linspace(0, 1, 256) ** [[0.3], [1], [3]] * 65535).astype(np.uint16)


@pytest.mark.parametrize("lut", [{"colormap": FIRE, "photometric": "palette"}, {"photometric": "miniswhite"}])
def test_imagejs_lookup_table_does_not_change_the_intensity(tmp_path, lut):
    values = np.arange(64, dtype=np.uint8).reshape(8, 8)
    tifffile.imwrite(path := tmp_path / "a.tif", values, description="ImageJ=1.54f\n", metadata=None, **lut)
    got = found_in(datasets.read_image(path), [values >= 32], path=str(path)).measure()
    assert {name: got[name][0] for name in got if "intensity" in name} == {"mean_intensity_1": 47.5}


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("LA", 1), ("I;16", 1), ("P", 3), ("RGB", 3)])
def test_a_png_has_its_own_number_of_channels_and_no_pixel_size(tmp_path, mode, channels):
    Image.new(mode, (8, 8)).save(path := tmp_path / "a.png", dpi=(96, 96))
    got = found_in(datasets.read_image(path), [np.ones((8, 8), bool)], path=str(path)).measure()
    assert (sum("intensity" in name for name in got), "area_um2" in got) == (channels, False)


def test_the_times_of_a_stacks_planes(tmp_path):
    planes, path = np.zeros((3, 2, 8, 8), np.uint8), tmp_path / "a.tif"
    tifffile.imwrite(path, planes, imagej=True, metadata={"axes": "TZYX", "finterval": 2, "tunit": "min"})
    assert list(read_calibration(path).times.values()) == [0, 0, 120, 120, 240, 240]
    stamps = {"DeltaT": [0, 1, 50, 51, 700, 701], "DeltaTUnit": ["ms"] * 6}
    tifffile.imwrite(path, planes, **ome(axes="TCYX", Plane=stamps))
    assert read_calibration(path).times == pytest.approx({0: 0, 1: 0.05, 2: 0.7})


def test_pixel_sizes_as_people_write_them():
    assert {as_pixel_size(x) for x in (0.5, "0.5", ".5 µm", "5e-1 microns", "0.5x0.5um", (0.5, 0.5))} == {
        (0.5, 0.5, "um")
    }
    for wrong in (0, "-1", "nan", "2 furlongs", "", "0,65", "1x2x3", (1, 0), float("inf")):
        with pytest.raises(ValueError, match="pixel size"):
            as_pixel_size(wrong)


@pytest.mark.parametrize("side", [4, 7])
def test_a_crowd_is_coloured_by_object_and_nothing_is_drawn_beside_the_objects(side):
    masks = np.dstack([ellipse((150, 150), 15 + 20 * y, 15 + 20 * x, 7, 7) for y, x in np.ndindex(side, side)])
    drawn = draw_detections(Detections(np.zeros((150, 150, 3), np.uint8), outputs(masks), ["BG", "cell"]))
    assert not drawn[~masks.any(2)].any()
    assert len({tuple(drawn[15 + 20 * y, 15 + 20 * x]) for y, x in np.ndindex(side, side)}) == side**2
