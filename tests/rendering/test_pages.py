"""The contents and size of HTML pages."""

import re

import numpy as np
import pytest

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from gpu_clustval._rendering.columns import Column
from tests.support import make_blobs

X, LABELS = make_blobs(spread=6)


def test_verdict_precedes_figures_and_tables():
    report = cv.evaluate(X, LABELS.clip(1))
    assert " ".join(str(report).split()).startswith(f"Clustering report {report.verdict}")
    for page in (report.to_html(), report._repr_html_()):
        assert re.findall("<h[23]>(.*?)<", page)[:7] == [
            "Verdict",
            "Silhouette plot",
            "Map of the rows",
            "Cluster similarity",
            "Scores",
            "Split candidates",
            "Clusters, weakest first",
        ]


def test_every_numeric_column_has_a_description():
    monitor = cv.DriftMonitor(X, LABELS)
    results = [
        cv.evaluate(X, LABELS.clip(1), truth=LABELS, indices=list(cv.INDICES)),
        cv.compare(X, {"all": LABELS, "some": LABELS - 1}, truth=LABELS),
        cv.select_k(X, range(1, 6), method="gap", n_references=2, random_state=0),
        cv.stability(X, 4, n_resamples=2, random_state=0),
        monitor.check(X + 9),
    ]
    for section in (section for result in results for section in result._build_sections()):
        for name in section.table.columns if section.table else ():
            column = section.columns[name]
            assert column.description or column.kind in ("name", "count"), name


@pytest.mark.parametrize(
    ("kind", "values", "cells"),
    [
        ("number", [0.12345, -1e-9, np.nan, np.inf], ["0.123", "0.000", "-", "inf"]),
        ("number", [1.5, 2, 3000], ["1.500", "2.000", "3,000.000"]),
        ("number", [540.618, 7595], ["540.6", "7,595.0"]),
        ("number", [2e-7, 3e-5], ["2.00e-07", "3.00e-05"]),
        ("fraction", [0.1234], ["12.3%"]),
        ("count", [12345], ["12,345"]),
        ("name", [12345], ["12345"]),
    ],
)
def test_cells_of_a_column_share_a_format(kind, values, cells):
    assert Column("", kind=kind).format_cells(np.array(values)) == cells


@pytest.mark.parametrize(
    ("k", "label_length", "is_complete"), [(1000, 40, True), (2500, 400, False)]
)
def test_page_of_many_clusters_is_under_2_mb(k, label_length, is_complete):
    rows, codes = make_blobs(3 * k, 3, k, spread=100)
    labels = np.array(
        [f"{code}".ljust(label_length, "x" if is_complete else "&") for code in codes]
    )
    page = cv.evaluate(rows, labels, ids=labels).to_html()
    assert len(page.encode()) < 2e6 and ("rows are shown" not in page) == is_complete


def test_silhouettes_are_subsampled_only_in_large_clusters():
    rows, labels = make_blobs(100_000, 2, 2)
    labels[:40] = 2
    report = cv.evaluate(rows, labels, metric="sqeuclidean")
    large, _, small = report._silhouettes.split_by_cluster(3)
    assert np.array_equal(small, report.silhouette.samples[:40])
    assert len(large) < 3500 and abs(large.mean() - report.clusters["silhouette"][0]) < 0.05


@pytest.mark.parametrize(
    "arguments",
    [
        {"X": np.zeros((6, 2)), "labels": [0, 0, 0, 1, 1, 1], "convention": "sklearn"},
        {"X": [-1, 1, -2, 2, 9, 9], "labels": [0, 0, 1, 1, 2, 2]},
        {"X": [0, 1, 2, 3], "labels": [0, 0, 0, 0], "convention": "dataframe"},
        {"X": [0, 1, 2, 3], "labels": [-1] * 4, "convention": "dataframe"},
        {"X": abs(np.subtract.outer(X[:, 0], X[:, 0])), "labels": LABELS, "metric": "precomputed"},
        {"X": X * 1e-30, "labels": LABELS, "indices": "inertia"},
        {"X": X, "labels": LABELS, "sample_weight": LABELS > 0},
    ],
)
def test_degenerate_reports_render_without_nan(arguments):
    page = cv.evaluate(**arguments).to_html()
    assert "<h2>Verdict" in page and not re.search(r"\bnan\b", page)


def test_html_flag_writes_title_and_monitor_history(tmp_path, capsys):
    np.save(rows := str(tmp_path / "X.npy"), X)
    np.save(labels := str(tmp_path / "labels.npy"), LABELS)
    page, baseline = tmp_path / "page.html", str(tmp_path / "baseline")
    assert main(["score", rows, labels, "--title", "May"]) == 2
    assert "add --html" in capsys.readouterr().err
    assert main(["score", rows, labels, "--html", str(page), "--title", "May"]) == 0
    assert "<h1>May</h1>" in page.read_text("utf-8")
    assert main(["monitor", baseline, rows, labels, "--init"]) == 0
    for _ in range(2):
        assert main(["monitor", baseline, rows, "--html", str(page)]) == 0
    assert "Of 2 checks so far" in page.read_text("utf-8")


def test_page_renders_after_dask_client_is_closed():
    distributed, da = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None):
        report = cv.evaluate(da.from_array(X, (70, -1)), da.from_array(LABELS, 70))
    bands = re.compile("<polygon.*</polygon>")
    assert bands.search(report.to_html())[0] == bands.search(cv.evaluate(X, LABELS).to_html())[0]
