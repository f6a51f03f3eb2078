"""Text, HTML and plots, and the escaping of user-provided text."""

from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure

import gpu_clustval as cv
from tests.support import make_blobs

SPECIAL_LABELS = ["<script>alert(1)</script>", r"$\nope{x}$", "=1+1", "\x1b[31mred\n"]
X, CODES = make_blobs(spread=1)
LABELS = np.array(SPECIAL_LABELS)[CODES]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags += [tag, *(name for name, _ in attributes)]

    def handle_data(self, data):
        self.text += data


def make_documents():
    return [
        cv.evaluate(X, LABELS, ids=LABELS),
        cv.compare(
            X,
            {
                name: np.where(i == CODES, -1, CODES) if i < 2 else CODES * 0
                for i, name in enumerate(SPECIAL_LABELS)
            },
        ),
        cv.DriftMonitor(X.repeat(5, axis=0), LABELS.repeat(5)).check(X + 99, np.zeros(200)),
    ]


def test_labels_are_escaped(tmp_path):
    for document in make_documents():
        assert "\x1b" not in str(document) and r"\x1b[31mred\n" in str(document)
        document.to_html(tmp_path / "page.html")
        in_file = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
        in_cell = Page(document._repr_html_())
        assert (in_file.tags.count("script"), in_cell.tags.count("script")) == (1, 0)
        for page in (in_file, in_cell):
            assert not {"src", "href", "link"} & set(page.tags)
            assert SPECIAL_LABELS[0] in page.text and SPECIAL_LABELS[2] in page.text


def test_long_table_is_truncated_only_in_the_terminal():
    report = cv.evaluate(*make_blobs(600, 3, 100))
    assert "The first 25 of 100 rows" in str(report)
    assert len(report.to_dict()["clusters"]) == 100 and "The first 25" not in report.to_html()


@pytest.mark.parametrize("has_truth", [False, True])
def test_terminal_tables_with_long_labels_fit_100_columns_in_two_blocks(has_truth):
    rows, codes = make_blobs(1540, 8, 77, spread=4)
    labels = np.array([f"card_payment_was_not_recognised_{code}" for code in codes])
    ids = [f"A long sentence that is the id of row {row}" for row in range(len(rows))]
    text = str(cv.evaluate(rows, labels, ids=ids, truth=labels if has_truth else None))
    section = text[text.index("\nClusters") :].partition("The first 25 of 77")[0]
    assert max(map(len, section.splitlines())) <= 100
    assert section.count("\n  cluster ") <= 2
    # Abbreviated names stay distinct, because their suffixes are kept.
    assert len({line.split()[0] for line in section.splitlines()[3:28]}) == 25


def test_wide_characters_are_aligned():
    assert repr(cv.Table({"name": ["東京", "e\u0301"], "n": [1, 22]})).splitlines() == [
        "name   n",
        "東京   1",
        "e\u0301     22",
    ]


def draw_plot(plot, result):
    ax = Figure().subplots()
    assert plot(result, ax=ax) is ax
    ax.figure.draw_without_rendering()  # a label taken for a formula would fail here
    return ax


def test_silhouette_plot():
    result = cv.silhouette(X, LABELS)
    ax = draw_plot(cv.plot_silhouette, result)
    assert set(SPECIAL_LABELS[1:3]) < {label.get_text() for label in ax.get_yticklabels()}
    xs = np.concatenate([path.vertices[:, 0] for path in ax.collections[0].get_paths()])
    assert (xs.min(), xs.max()) == (result.samples.min(), result.samples.max())
    assert (
        len(draw_plot(cv.plot_silhouette, cv.evaluate(*make_blobs(3000, 3, 100))).get_yticklabels())
        <= 31
    )


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean", "cosine", "manhattan", "canberra"])
@pytest.mark.parametrize(("k", "n_drawn"), [(5, 5), (120, 30)])
def test_report_similarity_equals_davies_bouldin_similarity(metric, k, n_drawn):
    rows, labels = make_blobs(600, 3, k)
    rows *= 1e15
    result = cv.davies_bouldin(rows, labels, metric=metric, similarity=True)
    report = cv.evaluate(rows, labels, metric=metric, indices="davies_bouldin")
    codes = result.clusters.searchsorted(report._similarity.clusters)
    assert np.allclose(report._similarity.matrix, result.similarity[np.ix_(codes, codes)])
    image = draw_plot(cv.plot_similarity, report).images[0].get_array()
    assert len(image) == n_drawn and np.isclose(image.max(), result.worst_ratio.max())


def test_map_preserves_cluster_separation():
    cluster_map = cv.evaluate(*make_blobs(600, 30, 3, spread=5))._map
    assert cv.silhouette_score(cluster_map.points, cluster_map.codes) > 0.8


def test_similarity_plot_orders_similar_clusters_adjacently():
    centers = {"a": 0, "b": 100, "c": 3, "d": 103, "e": 6, "f": 106}
    rows = [center + offset for center in centers.values() for offset in (-1, 1)]
    labels = np.repeat(list(centers), 2)
    for result in (cv.davies_bouldin(rows, labels, similarity=True), cv.evaluate(rows, labels)):
        ax = draw_plot(cv.plot_similarity, result)
        assert "".join(name.get_text() for name in ax.get_xticklabels()) in ("acebdf", "fdbeca")
        assert np.isclose(ax.images[0].get_array()[0, 1], 2 / 3)
    with pytest.raises(TypeError, match="similarity=True"):
        cv.plot_similarity(cv.davies_bouldin(X, LABELS))


@pytest.mark.parametrize(
    ("method", "first"), [("consensus", "mean_rank"), ("elbow", "inertia"), ("gap", "gap")]
)
def test_each_index_has_a_panel_in_its_own_units(method, first):
    result = cv.select_k(X, range(1, 6), method=method, n_references=2, random_state=0)
    panels = draw_plot(cv.plot_selection, result).figure.axes
    for name, panel in zip(dict.fromkeys([first, *result.votes]), panels, strict=True):
        curve, marker = panel.lines
        assert np.array_equal(curve.get_ydata(), result.table[name], equal_nan=True)
        assert marker.get_xdata()[0] == result.best_k and panel.get_ylim()[0] <= 0


@pytest.mark.parametrize("in_grid", [True, False])
def test_panels_stay_in_the_space_of_the_given_axes(in_grid):
    figure = Figure()
    ax = figure.add_subplot(2, 2, 1) if in_grid else figure.add_axes((0.1, 0.5, 0.4, 0.4))
    space = ax.get_position().padded(1e-9)
    assert cv.plot_selection(cv.select_k(X, range(2, 5), random_state=0), ax=ax) is ax
    boxes = [panel.get_position() for panel in figure.axes]
    assert len(boxes) == 4 and not boxes[0].overlaps(boxes[1])
    assert all(space.contains(*corner) for box in boxes for corner in box.corners())


def test_drift_plot():
    monitor = cv.DriftMonitor(X, LABELS)
    draw_plot(cv.plot_drift, monitor)
    for shift in (0, 5):
        monitor.check(X + shift, LABELS)
    movement, warning, _ = draw_plot(cv.plot_drift, monitor).figure.axes[2].lines
    assert list(movement.get_ydata()) == [check.movement for check in monitor.history]
    assert warning.get_ydata()[0] == monitor.thresholds.movement_warning
