import functools
import http.server
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from mrcnn.io.images import decode_image, pixels_of, read_header, read_image

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
DEEP = np.random.default_rng(1).integers(0, 65536, (24, 40, 5), np.uint16)


def check(path, expected):
    image = read_image(path, on_white=False)
    np.testing.assert_array_equal(image, expected)
    assert image.dtype == expected.dtype
    assert image.flags.writeable
    assert image.flags.c_contiguous
    assert read_header(path)[:2] == expected.shape[:2]


@pytest.mark.parametrize("name", ["RGB.png", "RGBA.png", "RGB.bmp", "RGB.ppm", "RGB.tif", "RGBA.tif", "CMYK.tif"])
def test_colour_modes(tmp_path, name):
    path = tmp_path / f"größe 图 {name}"
    Image.fromarray(RGB).convert(name.split(".")[0]).save(path)
    check(path, RGB)


@pytest.mark.parametrize("name", ["L.png", "LA.png", "1.png", "1.tif", "L.tif", "1.pbm"])
def test_grey_modes(tmp_path, name):
    grey = np.where(RGB[..., 0] > 127, 255, 0).astype(np.uint8)
    Image.fromarray(grey).convert(name.split(".")[0]).save(tmp_path / name)
    check(tmp_path / name, np.dstack([grey] * 3))


@pytest.mark.filterwarnings("error")
def test_palette_with_transparency(tmp_path):
    palette, indices = RGB[0], RGB[..., 0] % 40
    picture = Image.fromarray(indices)
    picture.putpalette(palette.tobytes())
    picture.save(tmp_path / "a.png", transparency=bytes([0, 128]))
    check(tmp_path / "a.png", palette[indices])


def cut_out(name):
    """A picture whose left third is transparent, and the options that save it so."""
    mode, is_hidden = name.split(".")[0], np.tile(np.arange(40) < 13, (24, 1))
    if "A" in mode:
        picture = Image.fromarray(RGB).convert(mode)
        picture.putalpha(Image.fromarray(np.where(is_hidden, 0, 255).astype(np.uint8)))
        return picture, {"lossless": True} if name.endswith("webp") else {}
    picture = Image.fromarray(np.where(is_hidden, 0, RGB[..., 0] % 39 + 1).astype(np.uint8))
    if mode == "P":
        picture.putpalette(RGB[0].tobytes())
    return picture.convert(mode), {"transparency": (0, 0, 0) if mode == "RGB" else 0}


@pytest.mark.parametrize("name", ["RGBA.png", "RGBA.tif", "RGBA.webp", "LA.png", "P.png", "P.gif", "L.png", "RGB.png"])
def test_transparency_is_white_in_a_file_an_upload_and_a_pil_image(tmp_path, name):
    picture, options = cut_out(name)
    picture.save(path := tmp_path / name, **options)
    want = np.array(picture.convert("RGB"))
    want[:, :13] = 255
    with Image.open(path) as opened:
        for got in (read_image(path, on_white=True), decode_image(path.read_bytes(), name), pixels_of(opened)):
            np.testing.assert_array_equal(got, want, strict=True)


def test_a_translucent_object_is_blended_as_pillow_blends_it():
    alpha = np.where(np.arange(40) < 20, 0, RGB[..., 0] // 2).astype(np.uint8)
    picture = Image.fromarray(np.dstack([RGB, alpha]))
    want = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    np.testing.assert_allclose(pixels_of(picture), np.asarray(want, int), atol=1)


def test_transparency_is_white_at_16_bits_and_in_a_stack(tmp_path):
    pixels, want = DEEP[..., :4].copy(), DEEP[..., :3].copy()
    pixels[:9, :, 3], pixels[9:, :, 3], want[:9] = 0, 65535, 65535
    cv2.imwrite(str(tmp_path / "a.png"), pixels[..., [2, 1, 0, 3]])
    tifffile.imwrite(tmp_path / "a.tif", np.stack([pixels] * 2), photometric="rgb")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", on_white=True), want)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", page=1, on_white=True), want)


@pytest.mark.parametrize("fourth", [RGB[..., 1], np.zeros((24, 40), np.uint8)], ids=["a depth map", "all zero"])
def test_a_fourth_channel_that_is_no_transparency_leaves_the_colours_alone(fourth):
    np.testing.assert_array_equal(pixels_of(Image.fromarray(np.dstack([RGB, fourth]))), RGB)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("trailer", [b"", b"a phone's own data"])
def test_jpeg_has_pillows_pixels(tmp_path, progressive, subsampling, trailer):
    path = tmp_path / "a.jpg"
    Image.fromarray(RGB[:23, :37]).save(path, progressive=progressive, subsampling=subsampling)
    path.write_bytes(path.read_bytes() + trailer)
    with Image.open(path) as picture:
        check(path, np.asarray(picture))


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_is_refused_wherever_it_is_cut(tmp_path, progressive):
    path = tmp_path / "a.jpg"
    # With a second picture inside, as cameras store a thumbnail.
    thumbnail = cv2.imencode(".jpg", RGB[:8, :8])[1].tobytes()
    Image.fromarray(RGB).save(path, progressive=progressive, icc_profile=thumbnail)
    data = path.read_bytes()
    for length in range(1, len(data) - 10, 7):
        path.write_bytes(data[:length])
        with pytest.raises(OSError, match=r"a\.jpg"):
            read_image(path)


def test_jpeg_with_a_webcams_padding_is_read_quietly(tmp_path, capfd):
    path = tmp_path / "a.jpg"
    Image.fromarray(RGB).save(path)
    expected, data = read_image(path), path.read_bytes()
    path.write_bytes(data[:-2] + bytes(64) + data[-2:])
    check(path, expected)
    assert not capfd.readouterr().err


@pytest.mark.parametrize("marker", [b"\xff\xc0", b"\xff\xda"])
@pytest.mark.parametrize("previews", [0, 1])
def test_jpeg_with_a_stray_marker_is_refused(tmp_path, marker, previews):
    path = tmp_path / "a.jpg"
    Image.fromarray(RGB).save(path)
    data = path.read_bytes()
    path.write_bytes(data[:-300] + marker + data[-298:] + data * previews)
    with pytest.raises(OSError, match=r"a\.jpg"):
        read_image(path)


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("CMYK", (8, 8), (0, 255, 255, 0)).save(tmp_path / "a.jpg")
    np.testing.assert_allclose(read_image(tmp_path / "a.jpg")[4, 4], [255, 0, 0], atol=3)


@pytest.mark.parametrize("suffix", ["png", "tif"])  # OpenCV compresses TIFF with LZW
@pytest.mark.parametrize(("stored", "expected"), [([0], [0, 0, 0]), ([2, 1, 0], [0, 1, 2]), ([2, 1, 0, 3], [0, 1, 2])])
def test_16_bit_values_are_kept(tmp_path, suffix, stored, expected):
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), DEEP[..., stored])
    check(tmp_path / f"a.{suffix}", DEEP[..., expected])


@pytest.mark.parametrize("dtype", ["uint16", "int32", "float32", "float64"])
@pytest.mark.parametrize("byteorder", "<>")
def test_deep_tiff_layouts(tmp_path, dtype, byteorder):
    values, path = (DEEP / 3).astype(dtype), tmp_path / "a.tif"
    write = functools.partial(tifffile.imwrite, path, byteorder=byteorder)
    write(values[..., 0])
    check(path, values[..., [0, 0, 0]])
    write(values[..., :3], photometric="rgb", compression="zlib")
    check(path, values[..., :3])
    write(values[..., :3].transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    check(path, values[..., :3])
    write(values[..., :3].transpose(2, 0, 1), photometric="minisblack")
    check(path, values[..., :3])
    write(values)
    check(path, values)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    for name in ("a.jpg", "a.png"):
        Image.fromarray(RGB).save(tmp_path / name, exif=exif)
        with Image.open(tmp_path / name) as picture:
            upright = np.array(ImageOps.exif_transpose(picture))
        check(tmp_path / name, upright)
    for dtype in (np.uint8, np.uint16):
        tifffile.imwrite(tmp_path / "a.tif", RGB.astype(dtype), extratags=[(274, "H", 1, orientation)])
        check(tmp_path / "a.tif", upright.astype(dtype))


@pytest.mark.shared
@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_real_rotated_photos_come_out_alike(orientation):
    folder = Path(__file__).parents[3] / "shared/data/exif"
    upright, turned = (read_image(folder / f"Landscape_{n}.jpg") for n in (1, orientation))
    assert cv2.absdiff(upright, turned).mean() < 5


@pytest.mark.parametrize("name", ["8.jpg", "8.png", "8.bmp", "8.tif", "8.webp", "16.png", "16.tif"])
@pytest.mark.parametrize("kept", [0, 0.005, 0.6])
@pytest.mark.filterwarnings("ignore")
def test_cut_off_files_are_named(tmp_path, name, kept):
    path = tmp_path / name
    cv2.imwrite(str(path), RGB if name[0] == "8" else DEEP[..., :3])
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(OSError, match=name):
        read_image(path)


def test_missing_files_and_other_things_are_named(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>Not found</html>")
    for read in (read_image, read_header):
        with pytest.raises(FileNotFoundError, match=r"gone\.jpg"):
            read(tmp_path / "gone.jpg")
        with pytest.raises(OSError, match=r"page\.jpg"):
            read(tmp_path / "page.jpg")
        with pytest.raises(OSError, match=tmp_path.name):
            read(tmp_path)


def test_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Image.fromarray(RGB).save(tmp_path / "a.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            check(f"http://127.0.0.1:{server.server_port}/a.png", RGB)
            with pytest.raises(OSError, match=r"gone\.png"):
                read_image(f"http://127.0.0.1:{server.server_port}/gone.png")
        finally:
            server.shutdown()
