"""report.html in a browser, and errors.csv."""

import csv
import io
import os

import numpy as np
import pytest
from PIL import Image

from mrcnn.evaluation.html_report import page as report
from mrcnn.evaluation.html_report import pictures
from mrcnn.evaluation.html_report.page import write_errors
from tests.browser import browser_page
from tests.evaluation.rectangles import SIZE, Rectangles, random_images, slot
from tests.evaluation.reports import SCREENS, column, drawn, error_counts, write

CLASSES = ["</script><script>alert(1)</script>", "=\"קטן\" 🎈 & 'co' $data <!--"]
NAMES = ["<img src=x onerror=alert(2)>.png", os.fsdecode(b"caf\xe9.png"), "-__proto__"]
IMAGES = [
    ([(slot(0), 1), (slot(1), 1)], [(slot(0), 1, 0.9), (slot(0, 16), 1, 0.6), (slot(9), 2, 0.95), (slot(10), 1, 0.2)]),
    ([(slot(2), 1), (slot(3), 2)], [(slot(2), 2, 0.8), (slot(3), 2, 0.9)]),
    ([(slot(4), 1)], [(slot(4, 6), 1, 0.7)]),
]


@pytest.fixture(scope="module")
def page():
    with browser_page(viewport=SCREENS["desktop"]) as opened:
        yield opened


def show(page, data, folder):
    result = write(data, folder / "report.html", title=CLASSES[0])
    page.goto((folder / "report.html").as_uri())
    return result


def test_the_table_has_a_row_for_each_error_and_no_formula(tmp_path):
    write_errors(tmp_path / "errors.csv", Rectangles(IMAGES, CLASSES, NAMES).evaluated().errors)
    with open(tmp_path / "errors.csv", encoding="utf-8", newline="") as file:
        heading, *rows = csv.reader(file)
    assert heading[:8] == ["image", "kind", "class", "score", "x1", "y1", "x2", "y2"]
    assert [[*row[:8], row[heading.index("label_error")]] for row in rows] == [
        [NAMES[0], "background", f"'{CLASSES[1]}", "0.95", "25", "25", "45", "45", "no label"],
        ["caf\\udce9.png", "wrong class", f"'{CLASSES[1]}", "0.8", "50", "0", "70", "20", "other class"],
        [NAMES[0], "duplicate", CLASSES[0], "0.6", "0", "0", "16", "20", ""],
        [NAMES[0], "missed", CLASSES[0], "", "25", "0", "45", "20", ""],
        [f"'{NAMES[2]}", "poor outline", CLASSES[0], "0.7", "100", "0", "106", "20", ""],
    ]


@pytest.mark.slow
def test_awkward_names_stay_text_and_nothing_is_fetched(page, tmp_path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    result = show(page, Rectangles(IMAGES, CLASSES, NAMES), tmp_path)
    assert column(page, 1) == [NAMES[0], "caf\\udce9.png", NAMES[2], NAMES[0], NAMES[0]]
    assert page.locator("#class option").all_text_contents() == ["all", *CLASSES]
    assert f"{result.mask['AP']:.3f}mask AP" in page.locator(".figure").all_text_contents()
    assert page.locator(".cost > b").all_text_contents() == [f"{x:.3f}" for x in result.error_costs.values()]
    assert f"2. Labelled {CLASSES[0]}, and the model sees {CLASSES[1]}" in page.text_content("#label-errors")
    page.locator("#worst .overlay").first.click()
    assert page.text_content("#viewer h2 bdi") == NAMES[0]
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


@pytest.mark.slow
def test_the_filters_narrow_every_list(page, tmp_path):
    def shown():
        return column(page, 2), page.locator("#worst .card").count(), page.locator("#label-errors .card").count()

    show(page, Rectangles(IMAGES, CLASSES, NAMES), tmp_path)
    assert shown() == (["background", "wrong class", "poor outline", "duplicate", "missed"], 3, 2)
    page.fill("#score", "0.8")
    assert shown() == (["background", "wrong class", "missed", "missed"], 3, 2)
    page.fill("#score", "0.1")
    page.select_option("#class", "1")
    assert shown() == (["wrong class", "poor outline", "duplicate", "background", "missed"], 3, 1)
    page.get_by_label("wrong class", exact=True).uncheck()
    page.fill("#search", "<IMG")
    assert shown() == (["duplicate", "background", "missed"], 1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "with_masks"), [(1, True), (5, False)])
def test_overlays_lie_on_their_objects_and_can_be_hidden(page, tmp_path, channels, with_masks):
    pixels = np.full((*SIZE, channels), 300, np.uint16)
    pixels[60:100, 120:180] = 900
    image = [((60, 120, 100, 180), 1)], [((10, 20, 50, 60), 1, 0.9)]
    show(page, Rectangles([image], pixels=pixels, with_masks=with_masks), tmp_path)
    page.locator("#worst .overlay").click()
    extent = "(path) => { const box = path.getBBox(); return [box.y, box.x, box.y + box.height, box.x + box.width]; }"
    truth, prediction = page.locator("#large path.truth.error"), page.locator("#large path.prediction.error")
    assert truth.evaluate(extent) == pytest.approx(image[0][0][0], abs=0.3)
    assert prediction.evaluate(extent) == pytest.approx(image[1][0][0], abs=0.3)
    page.uncheck("#viewer [data-overlay=truth]")
    assert (truth.is_visible(), prediction.is_visible()) == (False, True)
    page.uncheck("#viewer [data-overlay=prediction]")
    bare = Image.open(io.BytesIO(page.locator("#large image").screenshot())).convert("L").resize(SIZE[::-1])
    assert np.mean((np.asarray(bare) > 128) == (pixels[..., 0] > 300)) > 0.98


@pytest.mark.slow
def test_beyond_the_limit_of_pictures_every_error_is_still_listed(page, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_PICTURES", 5)
    result = show(page, Rectangles(random_images(0, 60), "abc"), tmp_path)
    assert drawn(page, "#worst image").count() == 5
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 5
    names, following = column(page, 1), page.locator("#errors").get_by_role("button", name="Next")
    assert len(names) == 50
    while following.is_enabled():
        following.click()
        names += column(page, 1)
    assert sorted(names) == sorted(each.image for each in result.errors)


@pytest.mark.slow
def test_beyond_the_limit_of_rows_every_error_is_still_counted(page, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_PICTURES", 0)
    monkeypatch.setattr(report, "MOST_ROWS", 20)
    result = show(page, Rectangles(random_images(0), "abc"), tmp_path)
    assert len(column(page, 1)) == 20
    assert f"leave out {len(result.errors) - 20} more" in page.text_content("#errors")
    assert error_counts(page) == result.error_counts


@pytest.mark.slow
@pytest.mark.parametrize("image", [([], []), ([(slot(0), 1)], [(slot(0), 1, 0.9)])], ids=["empty", "perfect"])
def test_a_report_without_errors_says_so(page, tmp_path, image):
    show(page, Rectangles([image]), tmp_path)
    assert page.locator("main .pager").all_inner_texts() == ["None."] * 3
