"""report.html as it is used: on a phone and on a desktop, by touch, by mouse and by keyboard."""

import io
import re
from collections import Counter
from string import ascii_lowercase

import cv2
import numpy as np
import pytest
from PIL import Image

from mrcnn.evaluation.counts import UNKNOWN
from mrcnn.io.markup import cell_text
from mrcnn.structures.patches import Patches
from tests.browser import browser_page
from tests.evaluation.rectangles import Rectangles, random_images, result_of, slot
from tests.evaluation.reports import SCREENS, cells, column, drawn, error_counts, panel, write

pytestmark = pytest.mark.slow

CAT, DOG, SCORED_AT = 1, 2, 0.304
LONG_NAME = "survey_2026/north_transect/camera_2/IMG_20260814_103212_cropped_and_straightened_final.png"
# The labels are a cat that is found, a cat that is found only at 0.2, and a cat that is taken for a dog.
NEIGHBOURS = (
    [(slot(9), CAT), (slot(10), CAT), (slot(17), CAT)],
    [(slot(9), CAT, 0.9), (slot(10), CAT, 0.2), (slot(17), DOG, 0.8), (slot(18), DOG, 0.95)],
)
SCENES = {
    "neighbours": Rectangles([NEIGHBOURS, ([(slot(0), DOG)], [])], names=[LONG_NAME, "dog.png"]),
    # Numbered names would be taken for a clip's frames, which get no intervals.
    "many": Rectangles(random_images(0, 26, crowds=True), "abc", [f"{x}.png" for x in ascii_lowercase]),
    "few": Rectangles(random_images(1, 8, classes=4, crowds=True), "abcd", with_masks=False),
}


class LargePhoto(Rectangles):
    """A photo of 6000 pixels with fine stripes, whose one label is a small ellipse."""

    size, box = (4000, 6000), (3000, 5000, 3020, 5030)

    def __init__(self):
        pixels = np.zeros((*self.size, 3), np.uint8)
        pixels[:, np.arange(6000) % 4 < 2] = 255
        super().__init__([([], [])], pixels=pixels)

    def load_mask(self, image_id):
        ellipse = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (30, 20)) > 0
        return Patches(self.size, np.array([self.box]), [ellipse]), np.array([CAT])

    def detect(self, _):
        return result_of([], self.size)


@pytest.fixture(scope="module")
def browser():
    with browser_page(has_touch=True, permissions=["clipboard-read", "clipboard-write"]) as page:
        page.set_default_timeout(10_000)
        yield page


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    for name, data in (SCENES | {"large": LargePhoto()}).items():
        write(data, folder / f"{name}.html", min_score=SCORED_AT)
    return folder


@pytest.fixture(params=SCREENS)
def opened(request, browser, reports):
    """A function that opens a scene's report on each screen in turn."""

    def open_report(name):
        browser.set_viewport_size(SCREENS[request.param])
        browser.goto((reports / f"{name}.html").as_uri())
        return browser

    return open_report


def press(locator, key="Enter"):
    locator.focus()
    locator.page.keyboard.press(key)


def is_focused(locator):
    return locator.evaluate("(element) => element === document.activeElement")


def captions(page):
    """The class names that the viewer's picture shows."""
    return sorted(re.search("[a-z]+", x)[0] for x in drawn(page, "#large text:visible").all_text_contents())


def listed_errors(page):
    """Read every page of "All errors"."""
    rows, following = cells(page.locator("#errors tbody")), page.locator("#errors").get_by_role("button", name="Next")
    while following.count() and following.is_enabled():
        press(following)
        rows += cells(page.locator("#errors tbody"))
    return rows


def texts(rows):
    return [["\u2013" if value is None else cell_text(value) for value in row] for row in rows]


def assert_page_counts(page, result):
    heading, *rows = texts(next(table for title, table in result.tables().items() if title.startswith("Counts")))
    is_blank = [name == "95% interval" and result.min_score != SCORED_AT for name in heading]
    rows = [["\u2013" if blank else x for x, blank in zip(row, is_blank, strict=True)] for row in rows]
    assert cells(panel(page, "Counts and sizes")) == [heading, *rows]
    assert page.get_by_text(f"The intervals are known only for a score of {SCORED_AT}").is_visible() == any(is_blank)
    images = Counter(tuple(row[1:]) for row in result.image_counts.tolist() if row[1] and row[2] != UNKNOWN)
    assert sorted(x.removesuffix("s") for x in page.locator("circle").all_text_contents()) == sorted(
        f"{result.class_names[class_id]}: {true} true, {found} found, in {times} image"
        for (class_id, true, found), times in images.items()
    )


def assert_page_shows(page, result):
    at, tables = f"{result.min_score:g}", result.tables()
    figures = page.locator(".figure").all_text_contents()
    for name in ("precision", "recall"):
        assert f"{texts([[getattr(result, name)]])[0][0]}{name} from {at}" in figures
    assert error_counts(page) == result.error_counts
    assert page.locator(".cost > b").all_text_contents() == [f"{x:.3f}" for x in result.error_costs.values()]
    assert cells(panel(page, "Each class")) == texts(next(iter(tables.values())))
    assert cells(panel(page, "The commonest mistakes")) == texts(tables["The commonest mistakes:"])
    assert_page_counts(page, result)
    doubts = [x for x in result.remarks() if "may be at fault" in x]
    assert re.findall(r"In \d+ of the \d+ errors the label may be at fault\.", page.inner_text("body")) == doubts
    assert sorted([*row[:3], *row[6:]] for row in listed_errors(page)) == sorted(
        [x.image, x.kind, x.class_name, f"{x.x1}, {x.y1}, {x.x2}, {x.y2}", x.label_error or ""] for x in result.errors
    )
    ranked = page.locator("#label-errors .name bdi").all_text_contents()
    assert ranked == [x.image for x in result.label_errors[:12]]


@pytest.mark.parametrize("scene", ["many", "few"])
def test_every_number_is_that_of_evaluate_at_the_threshold_that_is_set(opened, scene):
    page, data = opened(scene), SCENES[scene]
    assert_page_shows(page, data.evaluated(min_score=SCORED_AT))
    for threshold in (0.9, 0.12):
        page.fill("#score", str(threshold))
        assert_page_shows(page, data.evaluated(min_score=threshold))
    for key, threshold in {"ArrowRight": 0.13, "Home": 0, "End": 1}.items():
        press(page.locator("#score"), key)
        assert_page_shows(page, data.evaluated(min_score=threshold))
    # A detection counts at exactly its own score.
    threshold = max(score for _, _, score in data.images[data.evaluated().label_errors[0].image_id][1])
    page.fill("#score-value", str(threshold))
    assert error_counts(page) == data.evaluated(min_score=threshold).error_counts


def test_the_intervals_are_shown_or_else_the_reason_for_none(opened):
    result, figures = SCENES["many"].evaluated(), opened("many").locator(".figure").all_text_contents()
    for kind, metric in (("box", "AP"), ("mask", "AP"), ("mask", "AP50")):
        value, (lower, upper) = getattr(result, kind)[metric], result.intervals[metric][kind]
        assert f"{value:.3f}{kind} {metric}95% interval: {lower:.3f} to {upper:.3f}" in figures
    text = opened("few").inner_text("main")
    assert "8 images are too few" in text
    assert "95%" not in text


def test_a_tie_is_rounded_as_evaluate_prints_it(browser, tmp_path):
    data = Rectangles([([(slot(x), CAT) for x in range(16)], [(slot(0), CAT, 0.9)])])
    result = write(data, tmp_path / "report.html")
    browser.goto((tmp_path / "report.html").as_uri())
    assert result.recall == 0.0625
    assert_page_shows(browser, result)


def test_the_threshold_can_be_set_to_the_recommended_one_and_back(opened):
    page, data = opened("many"), SCENES["many"]
    best = data.evaluated().best_f1.threshold
    assert best != round(best, 2)
    press(page.get_by_role("button", name=f"Best F1: {best}"))
    assert_page_shows(page, data.evaluated(min_score=best))
    assert "These notes are for a score of 0.304" in page.inner_text("main")
    page.get_by_role("button", name="As scored: 0.304").tap()
    for unusable in ("", "7"):
        page.fill("#score-value", unusable)
        page.keyboard.press("Tab")
        assert page.input_value("#score-value") == "0.304"
    assert error_counts(page) == data.evaluated(min_score=SCORED_AT).error_counts


def test_the_threshold_stops_at_the_lowest_score_that_the_detector_gave(browser, tmp_path):
    write(SCENES["neighbours"], tmp_path / "report.html", floor=0.155)
    browser.goto((tmp_path / "report.html").as_uri())
    press(browser.locator("#score"), "Home")
    assert "The report does not know all detections under 0.155" in browser.inner_text("main")
    browser.keyboard.press("PageUp")
    assert float(browser.input_value("#score-value")) > 0.2


def test_a_label_is_missed_only_while_its_match_is_not_drawn(opened):
    page = opened("neighbours")
    for threshold, is_missed in (("0.21", True), ("0.2", False)):
        page.fill("#score", threshold)
        page.locator("#worst .overlay").first.tap()
        assert ("missed" in page.text_content("#own")) == is_missed
        detections = drawn(page, "#large path.prediction:not(.error)").get_attribute("d")
        assert detections.count("M") == (1 if is_missed else 2)
        assert page.locator("#large path.kind-0").count() == is_missed
        page.keyboard.press("Escape")


def test_tapping_a_worst_image_enlarges_it(opened):
    page = opened("many")
    thumbnail = drawn(page, "#worst image").first.bounding_box()
    page.locator("#worst .overlay").first.tap()
    large = drawn(page, "#large image").bounding_box()
    assert large["width"] > 2 * thumbnail["width"]
    assert large["x"] > -1
    assert large["x"] + large["width"] < page.viewport_size["width"] + 1
    assert page.locator("#own .items button").first.bounding_box()["y"] < page.viewport_size["height"] - 100
    page.tap("#large")
    assert drawn(page, "#large image").bounding_box()["width"] == pytest.approx(3 * large["width"])
    page.tap("#large")
    assert drawn(page, "#large image").bounding_box() == large
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_enter_on_close_leaves_the_viewer_closed_and_returns_to_the_row(opened):
    page = opened("many")
    row, close = page.locator("#errors tbody tr").nth(3), page.get_by_role("button", name="Close")
    press(row)
    assert page.is_visible("#viewer")
    for _ in range(5):
        if not is_focused(close):
            page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert not page.is_visible("#viewer")
    assert is_focused(row)


@pytest.mark.parametrize("section", ["#worst", "#errors"])
def test_next_and_previous_keep_the_focus_to_the_end_of_the_list(opened, section):
    page = opened("many")
    for name, end in (("Next", r"\u2013(\d+) of \1$"), ("Previous", "^1\u2013")):
        button = page.locator(section).get_by_role("button", name=name)
        button.focus()
        for _ in range(3):
            page.keyboard.press("Enter")
            assert is_focused(button)
        assert re.search(end, page.text_content(f"{section} .pager span"))


def test_nothing_covers_a_row_or_a_card_that_has_the_focus(opened):
    page = opened("many")
    page.locator("#errors tbody tr").last.focus()
    is_in_sight = """() => {
        const focused = document.activeElement, { left, top } = focused.getBoundingClientRect();
        return focused.contains(document.elementFromPoint(Math.max(left, 0) + 25, top + 6));
    }"""
    for _ in range(60):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(is_in_sight)


def test_zooming_to_one_error_keeps_the_others_as_errors(opened):
    page = opened("neighbours")
    page.get_by_label("missed", exact=True).uncheck()
    press(page.locator("#errors tbody tr", has_text="wrong class"))
    looks = "(paths) => paths.map((x) => [getComputedStyle(x).stroke, getComputedStyle(x).fill !== 'none'])"
    colours = "(keys) => keys.map((key) => getComputedStyle(key).backgroundColor)"
    missed, background, wrong_class = page.locator("#kinds .key").evaluate_all(colours)[:3]
    shown = dict(drawn(page, "#large path.error").evaluate_all(looks))
    assert shown == {missed: False, background: False, wrong_class: True}


def test_right_objects_have_their_class_names(opened):
    page = opened("neighbours")
    press(page.locator("#worst button:has(.overlay)").first)
    assert captions(page) == ["cat", "cat", "cat", "dog", "dog"]
    assert min(x.bounding_box()["height"] for x in page.locator("#large text").all()) >= 12
    page.uncheck("#viewer [data-overlay=prediction]")
    assert captions(page) == ["cat", "cat", "cat"]


def test_a_small_ellipse_in_a_large_photo_is_round_and_sharp(opened):
    page = opened("large")
    press(page.locator("#errors tbody tr"))
    inside = """(path, [top, left]) => Array.from({ length: 20 }, (_, y) => Array.from({ length: 30 }, (_, x) =>
        path.isPointInFill(new DOMPoint(left + x + 0.5, top + y + 0.5))))"""
    outlined = drawn(page, "#large path.error").evaluate(inside, LargePhoto.box[:2])
    assert np.array_equal(outlined, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (30, 20)))
    page.uncheck("#viewer [data-overlay=truth]")
    shades = np.asarray(Image.open(io.BytesIO(page.locator("#large").screenshot())).convert("L"))[2:-2]
    # The picture of the whole photo blurs the stripes to one grey.
    assert min(np.ptp(part, axis=1).min() for part in np.array_split(shades, 4, axis=1)) > 200


def test_the_name_of_a_file_with_a_doubtful_label_is_whole_and_can_be_copied(opened):
    page = opened("neighbours")
    card = page.locator("#label-errors .card").first
    fits = """(name) => [...name.getClientRects()].every((line) =>
        line.right <= name.closest(".card, td").getBoundingClientRect().right)"""
    for name in (card.get_by_text(LONG_NAME), page.locator("#errors").get_by_text(LONG_NAME).first):
        assert name.evaluate(fits)
        name.click(trial=True)
        box = name.bounding_box()
        page.mouse.move(box["x"] + 1, box["y"] + 8)
        page.mouse.down()
        page.mouse.move(box["x"] + 100, box["y"] + 8)
        page.mouse.up()
        assert page.evaluate("getSelection().toString()").startswith("survey")
        assert not page.is_visible("#viewer")
    page.evaluate("navigator.clipboard.writeText('')")
    press(card.get_by_role("button", name="Copy"))
    assert page.evaluate("navigator.clipboard.readText()") == LONG_NAME


def test_a_heading_sorts_the_class_table_and_the_order_outlasts_a_new_threshold(opened):
    page = opened("few")
    table = page.locator("table", has_text="box AP50")
    heading = table.get_by_role("button", name="recall")

    def recalls():
        *rows, totals = cells(table)[1:]
        assert totals[0] == "all"
        return [float(row[-1]) for row in rows]

    unsorted = recalls()
    assert sorted(unsorted) != unsorted != sorted(unsorted, reverse=True)
    press(heading)
    assert recalls() == sorted(unsorted)
    page.keyboard.press("Enter")
    assert recalls() == sorted(unsorted, reverse=True)
    page.fill("#score", "0.7")
    assert sorted(recalls(), reverse=True) == recalls() != sorted(unsorted, reverse=True)
    table.get_by_role("button", name="class").tap()
    assert [row[0] for row in cells(table)[1:]] == [*"abcd", "all"]


def test_the_class_filter_states_its_rule_and_follows_it(opened):
    page = opened("neighbours")
    assert page.get_by_text("errors whose detection or whose label has that class").is_visible()
    press(page.locator("#class"), "ArrowDown")
    assert column(page, 2) == ["wrong class", "missed"]
    page.keyboard.press("ArrowDown")
    assert column(page, 2) == ["background", "wrong class", "missed"]
