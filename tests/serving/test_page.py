"""The page on which to drop a photo, in a real browser, under a prefix, at a phone's width and at a desktop's."""

import base64
import io
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from fastapi import FastAPI
from PIL import Image

import mrcnn
from mrcnn.datasets import Shapes
from mrcnn.serving import Limits, create_app
from tests.browser import browser_page
from tests.serving.clients import HEIC, NAMES, PIXELS, encoded, running, sideways
from tests.support import TRAINED

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::mrcnn.inference.oversize.LargeImageWarning")]
WINDOWS = {"phone": {"width": 360, "height": 640}, "desktop": {"width": 1280, "height": 720}}
RECTANGLES = "elements => elements.map(x => x.getBoundingClientRect().toJSON())"
HIGHLIGHTED = """rows => rows.flatMap((row, index) =>
    getComputedStyle(row).backgroundColor === "rgba(0, 0, 0, 0)" ? [] : [index])"""
# Whether the element is inside the window, and nothing else covers its top or its bottom.
IS_IN_VIEW = """element => {
    const {left, top, bottom} = element.getBoundingClientRect();
    return [top + 2, bottom - 2].every(y => element.contains(document.elementFromPoint(left + 2, y)));
}"""


class Case(NamedTuple):
    """A page's address, a photo, and what the model behind that page finds when it is called on the photo."""

    url: str
    photo: Path
    found: mrcnn.Detections


@pytest.fixture(scope="module")
def cases(model, tmp_path_factory):
    folder, shapes = tmp_path_factory.mktemp("photos"), Shapes(range(64), 64)
    (few := folder / "<b>phone.tif").write_bytes(sideways("TIFF"))
    mosaic = np.vstack([np.hstack([shapes.load_image(8 * y + x) for x in range(8)]) for y in range(8)])
    (many := folder / "many.png").write_bytes(encoded(pixels=mosaic))
    settings = {"IMAGE_SCALE": 1, "IMAGE_RESIZE_MODE": "fit", "DETECTION_MIN_CONFIDENCE": 0.4}
    tiling = mrcnn.load(TRAINED, class_names=NAMES, DEVICE="cpu", **settings)
    found = {"few": model(few), "many": tiling(many)}
    assert 1 < len(found["few"]) < 10
    assert len(found["many"]) > 200
    own = FastAPI()
    own.mount("/few", create_app(model))
    own.mount("/many", create_app(tiling, Limits(max_tiles=200)))
    # Every test sends the same mosaic, so its tiles need not be searched again.
    tiling.find = lambda *_, **__: [found["many"]]
    with running(own) as port:
        yield {
            name: Case(f"http://127.0.0.1:{port}/{name}", photo, found[name])
            for name, photo in {"few": few, "many": many}.items()
        }


@pytest.fixture(scope="module")
def shared_page():
    with browser_page(has_touch=True) as page:
        # Playwright takes over the file dialog a moment after its first listener is added, too late for a key press.
        page.on("filechooser", lambda _: None)
        yield page


@pytest.fixture(params=WINDOWS)
def page(request, shared_page):
    shared_page.set_viewport_size(WINDOWS[request.param])
    shared_page.mouse.move(0, 0)
    yield shared_page
    shared_page.unroute_all()


def choose(page, photo):
    """Choose a photo by keyboard, and wait for its result or its error."""
    page.focus("#file")
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Space")
    chooser.value.set_files(photo)
    page.wait_for_selector("#result:visible, #error:visible")


def show(page, case):
    """Open the case's page with its photo, and return the rows."""
    page.goto(case.url)
    choose(page, case.photo)
    return page.locator("#objects tr")


def drop(page, *files, link=None):
    """Drop files or a link, as the desktop or another window would."""
    items = [{"mimeType": "text/uri-list", "data": link}] if link else []
    data = {"items": items, "files": list(map(str, files)), "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": 100, "y": 70, "data": data})
    session.detach()


def error_on(page):
    return page.wait_for_selector("#error").text_content()


def picture_at(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))


def overlay(page):
    return page.evaluate("masks.toDataURL()")


def captions_of(found):
    return [f"{name} {score:.3f}" for name, score in zip(found.names, found.scores, strict=True)]


def assert_singled_out(page, found, row):
    """Check that this row alone is highlighted, and that its object alone is drawn."""
    assert page.locator("#objects tr").evaluate_all(HIGHLIGHTED) == [row]
    painted = picture_at(overlay(page))[..., 3]
    ys, xs = np.nonzero(painted)
    drawn = np.array([ys.min(), xs.min(), ys.max() + 1, xs.max() + 1]) * found.image.shape[0] / len(painted)
    # Half of the box's line, which is 1.5 pixels wide on the screen, lies outside the box.
    line = 1.5 * found.image.shape[0] / page.locator("#masks").bounding_box()["height"]
    np.testing.assert_allclose(drawn, found.boxes[row], atol=line)


def assert_all_shown(page, whole_overlay):
    assert page.locator("#objects tr").evaluate_all(HIGHLIGHTED) == []
    assert overlay(page) == whole_overlay


def test_masks_lie_on_the_upright_photo_and_nothing_else_is_fetched(page, cases):
    url, _, found = cases["few"]
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    rows = show(page, cases["few"])
    assert page.locator("#photo").bounding_box() == page.locator("#masks").bounding_box()
    assert np.abs(picture_at(page.get_attribute("#photo", "src")) - PIXELS.astype(int)).mean() < 6
    for row, mask in enumerate(found.masks):
        rows.nth(row).hover()
        # The canvas has ten pixels for each of the photo's.
        assert mask.any()
        np.testing.assert_array_equal(picture_at(overlay(page))[5::10, 5::10, 3] > 0, mask)
    assert all(each.startswith((url, "data:")) for each in requested)


@pytest.mark.parametrize("name", ["few", "many"])
def test_every_number_is_the_models(page, cases, name):
    _, photo, found = cases[name]
    rows, (height, width) = show(page, cases[name]), found.image.shape[:2]
    summary = f"{len(found)} objects in {photo.name}, {width} \N{MULTIPLICATION SIGN} {height} pixels."
    assert page.text_content("#status").startswith(summary)
    listed = rows.evaluate_all("rows => rows.map(row => [...row.cells].map(x => x.textContent).join(' '))")
    assert listed == captions_of(found)
    for caption in captions_of(found)[:5]:
        page.keyboard.press("Tab")
        assert page.locator("#captions > *").all_text_contents() == [caption]


def test_a_score_is_rounded_only_once(page, cases, model, monkeypatch):
    found = cases["few"].found[[0]]
    found.scores[0] = 0.812496  # To five decimals this is 0.8125, which a browser rounds up.
    monkeypatch.setattr(model, "find", lambda *_, **__: [found])
    assert show(page, cases["few"]).locator("td").last.text_content() == "0.812"
    assert page.text_content("#captions").endswith(" 0.812")


def test_a_photo_without_objects_is_shown_without_a_list(page, cases, model, monkeypatch):
    monkeypatch.setattr(model, "find", lambda *_, **__: [cases["few"].found[:0]])
    show(page, cases["few"])
    assert page.text_content("#status").startswith("0 objects in")
    assert page.locator("#picture").evaluate(IS_IN_VIEW)
    assert page.is_hidden("#list")


def test_keypoints_keep_their_size_on_the_screen(page, cases, model, monkeypatch):
    outputs = {"rois": [[0, 0, 96, 128]], "class_ids": [1], "scores": [0.9], "keypoint_scores": [[0.9, 0.1, 0.9]]}
    outputs["keypoints"] = [[[40, 60, 1], [80, 60, 1], [100, 60, 0]]]  # The second is unsure, and the third absent.
    monkeypatch.setattr(model, "find", lambda *_, **__: [mrcnn.Detections(PIXELS, outputs, model.class_names)])
    show(page, cases["few"])
    across = picture_at(overlay(page))[600, :, 3] / 255
    across[:100] = across[-100:] = 0  # This clears the sides of the box.
    assert np.average(np.arange(1280) + 0.5, weights=across) == pytest.approx(400, abs=1)
    assert across.mean() * page.locator("#masks").bounding_box()["width"] == pytest.approx(6, abs=0.5)


def test_captions_can_be_read_at_any_size(page, cases):
    show(page, cases["few"])
    captions, window = page.locator("#captions > *"), page.viewport_size
    for size in (window, {"width": window["height"], "height": window["width"]}):
        page.set_viewport_size(size)
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        assert captions.first.text_content() == captions_of(cases["few"].found)[0]
        assert min(captions.evaluate_all("all => all.map(x => parseFloat(getComputedStyle(x).fontSize))")) >= 12
        places, (frame,) = captions.evaluate_all(RECTANGLES), page.locator("#photo").evaluate_all(RECTANGLES)
        assert len(places) > 1
        for start, end in (("left", "right"), ("top", "bottom")):
            assert all(frame[start] <= each[start] and each[end] <= frame[end] for each in places)
        for a, b in itertools.permutations(places, 2):
            assert not (a["left"] <= b["left"] < a["right"] and a["top"] < b["bottom"] and b["top"] < a["bottom"])
        assert page.evaluate("document.documentElement.scrollWidth") == size["width"]


@pytest.mark.parametrize("height", [640, 360])
def test_the_picture_stays_in_view_down_a_long_list(page, cases, height):
    page.set_viewport_size(page.viewport_size | {"height": height})
    rows, found = show(page, cases["many"]), cases["many"].found
    last = len(found) - 1
    for key, row in [("Tab", 24), ("End", last), ("Shift+Tab", last - 19), ("ArrowUp", last - 20), ("Home", 0)]:
        for _ in range({"Tab": 25, "Shift+Tab": 19}.get(key, 1)):
            page.keyboard.press(key)
        assert page.locator("#picture").evaluate(IS_IN_VIEW)
        assert rows.nth(row).evaluate(IS_IN_VIEW)
        assert_singled_out(page, found, row)


def test_a_second_photo_starts_at_the_top_with_every_object(page, cases):
    rows = show(page, cases["many"])
    whole = overlay(page)
    rows.last.click()
    assert not rows.first.evaluate(IS_IN_VIEW)
    page.mouse.move(0, 0)
    choose(page, cases["many"].photo)
    assert page.evaluate("[scrollY, list.scrollTop]") == [0, 0]
    assert rows.first.evaluate(IS_IN_VIEW)
    assert_all_shown(page, whole)


def test_a_clicked_row_singles_out_its_object_until_it_is_released(page, cases):
    rows, found = show(page, cases["few"]), cases["few"].found
    whole = overlay(page)
    for release in (rows.nth(1).click, page.locator("#picture").click, lambda: page.keyboard.press("Escape")):
        rows.nth(1).click()
        page.mouse.move(0, 0)
        assert_singled_out(page, found, 1)
        rows.first.hover()
        assert_singled_out(page, found, 0)
        page.mouse.move(0, 0)
        assert_singled_out(page, found, 1)
        release()
        assert_all_shown(page, whole)


def test_a_row_is_chosen_and_released_by_touch_and_by_keyboard(page, cases):
    rows, found = show(page, cases["many"]), cases["many"].found
    whole = overlay(page)
    rows.nth(1).tap()
    assert_singled_out(page, found, 1)
    rows.nth(1).tap()
    assert_all_shown(page, whole)
    # The mouse now rests on the list, whose rows will scroll under it.
    rows.first.hover()
    for key, row in [("ArrowDown", 2), ("Enter", None), ("Space", 2), ("End", len(found) - 1), ("Escape", None)]:
        page.keyboard.press(key)
        if row is None:
            assert_all_shown(page, whole)
        else:
            assert_singled_out(page, found, row)


def test_dropping_anything_but_one_file_keeps_the_result(page, cases):
    url, photo, found = cases["few"]
    rows = show(page, cases["few"])
    status = page.text_content("#status")
    page.keyboard.press("Tab")
    for act, message in [
        (lambda: page.drag_and_drop("header a", "#drop"), "That is a link"),
        (lambda: drop(page, photo, cases["many"].photo), "These are 2 files"),
        (lambda: drop(page, link=f"{url}/health"), "That is a link"),
    ]:
        act()
        assert page.is_visible("#result")
        assert message in error_on(page)
        assert (page.text_content("#status"), rows.count()) == (status, len(found))
        assert_singled_out(page, found, 0)
    drop(page, photo)
    page.wait_for_selector("#error", state="hidden")
    page.wait_for_selector("#result")


UNUSABLE = {
    "<i>empty.jpg": (b"", " is empty. Copy or download it again"),
    "IMG_1.HEIC": (HEIC, ": The upload is a HEIC photo, which is not read. Export it as JPEG"),
    "scan.pdf": (encoded("PDF"), ": The upload is none of JPEG, PNG, TIFF, WebP, AVIF, GIF, BMP. If it is a picture"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_file_gets_its_cause_and_a_fix_for_a_person(page, cases, tmp_path, name):
    content, message = UNUSABLE[name]
    (tmp_path / name).write_bytes(content)
    show(page, cases["few"])
    choose(page, tmp_path / name)
    assert error_on(page).startswith(name + message)
    assert not any(advice in error_on(page) for advice in ("curl", "Send"))
    assert page.locator("#error").evaluate(IS_IN_VIEW)
    assert page.is_hidden("#result")
    choose(page, cases["few"].photo)
    assert (page.is_visible("#result"), page.is_hidden("#error")) == (True, True)


def test_a_folder_is_not_blamed_on_the_server(page, cases):
    page.goto(cases["few"].url)
    drop(page, folder := cases["few"].photo.parent)
    assert error_on(page).startswith(f"{folder.name} cannot be read. It may be a folder")
    assert "server" not in error_on(page)


def test_a_stopped_server_is_not_blamed_on_the_file(page, cases, model):
    with running(create_app(model)) as port:
        page.goto(f"http://127.0.0.1:{port}/")
    choose(page, cases["few"].photo)
    assert error_on(page).startswith("The server does not answer. Start it again")
    assert "file" not in error_on(page)


def test_a_proxy_without_its_server_and_a_broken_connection_are_told_apart(page, cases):
    page.goto(cases["few"].url)
    for fault, message in [
        (lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "The server does not answer."),
        (lambda route: route.abort("connectionreset"), "The connection broke"),
    ]:
        page.route("**/detect?*", fault)
        choose(page, cases["few"].photo)
        assert error_on(page).startswith(message)
