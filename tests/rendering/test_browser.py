"""Each page, in a real browser."""

import numpy as np
import pytest
from sklearn.cluster import KMeans

import gpu_clustval as cv
from tests.rendering.browser import start_browser
from tests.support import make_blobs

pytestmark = pytest.mark.xdist_group("browser")

MARKUP = '"></title></svg><img src=x.png onerror=alert(1)><script>alert(2)</script>'
X, CODES = make_blobs(spread=6)
LABELS = np.array([MARKUP, "b" * 400, "c", "d"])[CODES]


def make_monitor():
    monitor = cv.DriftMonitor(X, LABELS)
    for shift in (0, 9):
        monitor.check(X + shift, LABELS)
    return monitor


RESULTS = {
    "report": lambda: cv.evaluate(X, LABELS, ids=LABELS, truth=LABELS),
    "comparison": lambda: cv.compare(X, {MARKUP: CODES, "halves": CODES % 2, "one": CODES * 0}),
    "selection": lambda: cv.select_k(X, range(1, 6), random_state=0),
    "tuning": lambda: cv.tune(X, KMeans(n_init=1, random_state=0), {"n_clusters": [2, 4]}),
    "stability": lambda: cv.stability(X, 4, n_resamples=2, random_state=0),
    "check": lambda: make_monitor().history[-1],
    "history": make_monitor,
}


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with start_browser(tmp_path_factory.mktemp("profile")) as instance:
        yield instance


@pytest.mark.parametrize("name", RESULTS)
def test_page_fits_390_px_makes_no_requests_and_escapes_text(browser, tmp_path, name):
    path = tmp_path / "page.html"
    RESULTS[name]().to_html(path, title=MARKUP)
    browser.open(path, width=390)
    assert (
        browser.evaluate("[document.title, document.querySelector('h1').innerText]") == [MARKUP] * 2
    )
    assert browser.evaluate("document.querySelectorAll('img, script').length") == 1
    assert browser.evaluate("document.querySelector('figure svg').clientHeight") > 50
    assert browser.evaluate("document.documentElement.scrollWidth") <= 390
    requests = browser.get_events("Network.requestWillBeSent")
    assert [request["request"]["url"] for request in requests] == [path.as_uri()]
    assert not browser.get_events("Log.entryAdded") + browser.get_events("Runtime.exceptionThrown")


def test_content_security_policy_blocks_injected_script(browser, tmp_path):
    path = tmp_path / "page.html"
    page = RESULTS["stability"]().to_html()
    path.write_text(page.replace("<footer>", "<script>window.ran = 1</script><footer>"), "utf-8")
    browser.open(path)
    assert browser.evaluate("window.ran") is None and browser.get_events("Log.entryAdded")


def test_sorting_and_searching(browser, tmp_path):
    sizes = [900, 30, 1200, 5, 100, 7, 8, 9, 10, 11, 12]
    codes = np.arange(len(sizes)).repeat(sizes)
    data = 100 * codes + np.random.default_rng(0).normal(size=len(codes))
    names = [f"Group {code}" for code in range(len(sizes))]
    path = tmp_path / "page.html"
    cv.evaluate(data, np.array(names)[codes]).to_html(path)
    browser.open(path)
    browser.evaluate(
        "section = [...document.querySelectorAll('section')]"
        ".find((each) => each.querySelector('h2').innerText.startsWith('Clusters')); 0"
    )

    def read_column(column):
        cells = f"[...section.querySelectorAll('tbody td:nth-child({column + 1})')]"
        return browser.evaluate(
            f"{cells}.filter((c) => c.checkVisibility()).map((c) => c.innerText)"
        )

    def click_header(column):
        browser.evaluate(f"section.querySelectorAll('th button')[{column}].click()")

    for descending in (False, True):
        click_header(1)
        assert read_column(1) == [f"{size:,}" for size in sorted(sizes, reverse=descending)]
    click_header(0)
    assert read_column(0) == names
    browser.evaluate("section.querySelector('input').focus()")
    browser.call("Input.insertText", text="group 3")
    assert "Group 3" in read_column(0) and len(read_column(0)) <= 3  # its neighbors may name it
    browser.call("Input.insertText", text="?")
    assert browser.evaluate("section.querySelector('output').value") == "0 of 11 rows"


@pytest.fixture(scope="module")
def report_of_77_clusters(tmp_path_factory):
    data, codes = make_blobs(1540, 8, 77, spread=4)
    labels = np.array([f"card_payment_{code}_not_recognised" for code in codes])
    ids = [f"38.4% of a long sentence that is the id of row {row}" for row in range(len(data))]
    path = tmp_path_factory.mktemp("pages") / "report.html"
    cv.evaluate(data, labels, ids=ids).to_html(path)
    return path


SELECT_LONG_TABLE = """
    container = document.querySelector('.table:has(tr:nth-child(77))');
    input = container.parentElement.querySelector('input'); 0"""


@pytest.mark.parametrize("width", [390, 820])
def test_every_cell_can_be_scrolled_into_full_view(browser, report_of_77_clusters, width):
    browser.open(report_of_77_clusters, width=width)
    hidden_cells = browser.evaluate("""
        [...document.querySelectorAll('tbody tr:first-child td')].filter((cell) => {
            cell.scrollIntoView({ block: 'center', inline: 'end' });
            const { left, right, top } = cell.getBoundingClientRect();
            const isCovered = (x) => document.elementFromPoint(x, top + 5) !== cell;
            return isCovered(left + 3) || isCovered(right - 3);
        }).map((cell) => cell.innerText)""")
    assert hidden_cells == []


def test_sorting_scrolls_to_the_first_row(browser, report_of_77_clusters):
    browser.open(report_of_77_clusters, width=390)
    browser.evaluate(SELECT_LONG_TABLE)
    assert browser.evaluate("container.scrollTo(60, 500); container.scrollTop") == 500
    browser.evaluate("container.querySelectorAll('th button')[1].click()")
    assert browser.evaluate("[container.scrollLeft, container.scrollTop]") == [60, 0]


def test_search_box_matches_the_visible_rows_after_back(browser, report_of_77_clusters):
    browser.open(report_of_77_clusters)
    browser.evaluate(f"{SELECT_LONG_TABLE}; input.focus()")
    browser.call("Input.insertText", text="payment_13_")
    count_rows = "container.querySelectorAll('tbody tr:not([hidden])').length"
    assert 0 < browser.evaluate(count_rows) < 77
    other_page = report_of_77_clusters.with_name("other.html")
    other_page.write_text("<p>Another page")
    browser.open(other_page)
    browser.events.clear()
    browser.evaluate("history.back()")
    browser.wait_for_event("Page.loadEventFired")
    browser.evaluate("new Promise(requestAnimationFrame)")  # form state is restored after the load
    browser.evaluate(SELECT_LONG_TABLE)
    assert browser.evaluate(f"[input.value, {count_rows}]") == ["", 77]


def test_map_of_77_clusters_is_not_covered_by_labels(browser, report_of_77_clusters):
    browser.open(report_of_77_clusters, width=390)
    labels = browser.evaluate("""
        [...document.querySelectorAll('svg[aria-label*=scatter] text')].map((text) => {
            const { x, y, width, height } = text.getBBox();
            return { text: text.textContent, box: [x, y, x + width, y + height] };
        }).filter((label) => label.text)""")
    boxes = np.array([label["box"] for label in labels])
    overlaps = (boxes[:, None, :2] < boxes[None, :, 2:]).all(axis=2)
    assert np.array_equal(overlaps & overlaps.T, np.eye(len(boxes)))
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    assert areas[boxes[:, 1] < 380].sum() < 0.02 * 380**2 and boxes[:, 2].max() <= 380
    texts = [label["text"] for label in labels]
    assert sum(text.startswith("card_") for text in texts) == 12 and "65 other clusters" in texts


def test_dark_color_scheme_applies_to_screen_but_not_print(browser, tmp_path):
    path = tmp_path / "page.html"
    RESULTS["stability"]().to_html(path)
    red = "+getComputedStyle(document.querySelector('svg text')).color.match(/\\d+/)[0]"
    for scheme, media, is_light_text in [
        ("light", "screen", False),
        ("dark", "screen", True),
        ("dark", "print", False),
    ]:
        browser.open(path, scheme=scheme, media=media)
        assert (browser.evaluate(red) > 128) == is_light_text
