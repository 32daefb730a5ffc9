"""report.html in a browser, and errors.csv."""

import csv
import io
import os

import numpy as np
import pytest
from PIL import Image

from mrcnn.evaluation.analysis import Analysis
from mrcnn.evaluation.collecting import collect
from mrcnn.evaluation.html_report import page as report
from mrcnn.evaluation.html_report.page import write_errors
from mrcnn.evaluation.scoring import evaluation_of
from tests.browser import browser_page
from tests.evaluation.rectangles import SIZE, Rectangles, random_images, slot

CLASSES = ["</script><script>alert(1)</script>", "=\"קטן\" 🎈 & 'co' $data <!--"]
NAMES = ["<img src=x onerror=alert(2)>.png", os.fsdecode(b"caf\xe9.png"), "-__proto__"]
IMAGES = [
    ([(slot(0), 1), (slot(1), 1)], [(slot(0), 1, 0.9), (slot(0, 16), 1, 0.6), (slot(9), 2, 0.95), (slot(10), 1, 0.2)]),
    ([(slot(2), 1), (slot(3), 2)], [(slot(2), 2, 0.8), (slot(3), 2, 0.9)]),
    ([(slot(4), 1)], [(slot(4, 6), 1, 0.7)]),
]


@pytest.fixture(scope="module")
def page():
    with browser_page(viewport={"width": 1300, "height": 900}) as opened:
        yield opened


def show(page, data, folder):
    collected = collect(data, data.detect)
    analysis = Analysis(*collected[:3], 0.5)
    result = evaluation_of(collected, 0.5, analysis)
    report.write_report(folder / "report.html", CLASSES[0], result, analysis, data.load_image)
    page.goto((folder / "report.html").as_uri())
    return result


def column(page, number):
    return page.locator(f"#errors tbody td:nth-child({number})").all_text_contents()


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
    page.locator("#worst .card").first.click()
    assert page.text_content("#viewer h2").strip() == NAMES[0]
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert [url for url in requests if not url.startswith("data:")] == [page.url]


@pytest.mark.slow
def test_the_filters_narrow_every_list(page, tmp_path):
    def shown():
        return column(page, 2), page.locator("#worst .card").count(), page.locator("#label-errors .card").count()

    show(page, Rectangles(IMAGES, CLASSES, NAMES), tmp_path)
    assert shown() == (["background", "wrong class", "poor outline", "duplicate", "missed"], 3, 2)
    page.fill("#score", "0.8")
    assert shown() == (["background", "wrong class", "missed"], 2, 2)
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
    page.locator("#worst .card").click()
    extent = "(path) => { const box = path.getBBox(); return [box.y, box.x, box.y + box.height, box.x + box.width]; }"
    truth, prediction = page.locator("#large .truth .error"), page.locator("#large .prediction .error")
    assert truth.evaluate(extent) == pytest.approx(image[0][0][0], abs=0.3)
    assert prediction.evaluate(extent) == pytest.approx(image[1][0][0], abs=0.3)
    page.uncheck("#viewer [data-overlay=truth]")
    assert (truth.is_visible(), prediction.is_visible()) == (False, True)
    page.uncheck("#viewer [data-overlay=prediction]")
    bare = Image.open(io.BytesIO(page.locator("#large image").screenshot())).convert("L").resize(SIZE[::-1])
    assert np.mean((np.asarray(bare) > 128) == (pixels[..., 0] > 300)) > 0.98


@pytest.mark.slow
def test_beyond_the_limit_of_pictures_every_error_is_still_listed(page, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MOST_PICTURES", 5)
    result = show(page, Rectangles(random_images(0, 60), "abc"), tmp_path)
    assert page.locator("#worst image").count() == 5
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 5
    names, following = column(page, 1), page.locator("#errors").get_by_role("button", name="Next")
    assert len(names) == 50
    while following.is_enabled():
        following.click()
        names += column(page, 1)
    assert sorted(names) == sorted(each.image for each in result.errors)


@pytest.mark.slow
@pytest.mark.parametrize("image", [([], []), ([(slot(0), 1)], [(slot(0), 1, 0.9)])], ids=["empty", "perfect"])
def test_a_report_without_errors_says_so(page, tmp_path, image):
    show(page, Rectangles([image]), tmp_path)
    assert page.locator("main .pager").all_text_contents() == ["None."] * 3
