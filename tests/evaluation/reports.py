"""Writing report.html, and reading it in a browser."""

from mrcnn.evaluation.analysis import Analysis
from mrcnn.evaluation.collecting import collect
from mrcnn.evaluation.html_report.page import write_report
from mrcnn.evaluation.scoring import evaluation_of

SCREENS = {"phone": {"width": 390, "height": 720}, "desktop": {"width": 1300, "height": 900}}


def write(data, path, min_score=0.5, title="The model", floor=0):
    """Write the report alone, without the plots that `score` adds, and return the Evaluation."""
    collected = collect(data, data.detect)
    analysis = Analysis(*collected[:3], min_score, floor)
    result = evaluation_of(collected, min_score, analysis)
    write_report(path, title, result, analysis, data.load_image)
    return result


def drawn(page, selector):
    """Return a locator after the next frame, since a picture is drawn once it has a size."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
    return page.locator(selector)


def column(page, number):
    return page.locator(f"#errors tbody td:nth-child({number})").all_text_contents()


def panel(page, title):
    return page.locator("section", has=page.locator("h2", has_text=title))


def cells(place, rows="tr"):
    return place.locator(rows).evaluate_all("(rows) => rows.map((row) => [...row.cells].map((x) => x.textContent))")


def error_counts(page):
    texts = (text.split(" · ") for text in page.locator(".cost > span").all_text_contents())
    return {kind: int(count.split()[0]) for kind, count in texts}
