"""Errors whose remedy is a keyword, a function or a package to install."""

import sys

import pytest
from scipy.spatial.distance import pdist

import gpu_clustval as cv
import gpu_clustval.sklearn as drop_in
from gpu_clustval._errors import import_extra
from tests.support import make_blobs

X, LABELS = make_blobs(60, 3, 3)


@pytest.mark.parametrize(
    ("function", "keyword", "suggested"),
    [
        (cv.evaluate, "n_suspect", "n_suspects"),
        (cv.evaluate, "seed", "random_state"),
        (cv.evaluate, "labels_true", "truth"),
        (cv.silhouette_score, "samplesize", "sample_size"),
        (cv.silhouette_score, "weights", "sample_weight"),
        (cv.davies_bouldin_score, "metrics", "metric"),
        (cv.dbcv_score, "roworder", "row_order"),
        (cv.DriftMonitor, "baseline", "baseline_score"),
        (drop_in.silhouette_score, "seed", "random_state"),
        (lambda X, _, **keyword: cv.select_k(X, **keyword), "seed", "random_state"),
        (lambda X, _, **keyword: cv.select_k(X, **keyword), "k_range", "ks"),
        (lambda X, y, **keyword: cv.compare(X, {"a": y}, **keyword), "indexes", "indices"),
    ],
)
def test_unknown_keyword_error_suggests_a_parameter_of_the_function(function, keyword, suggested):
    with pytest.raises(TypeError, match=f"'{keyword}': did you mean '{suggested}'"):
        function(X, LABELS, **{keyword: 1})


def test_parameter_of_another_function_is_not_suggested():
    with pytest.raises(TypeError, match="'seed': use one of") as caught:
        cv.davies_bouldin_score(X, LABELS, seed=1)
    assert "random_state" not in str(caught.value)


def test_unknown_keyword_with_a_callable_metric():
    def distance(a, b, power=1):
        return abs(a - b).sum() ** power

    for keyword, suggested in (("n_suspect", "n_suspects"), ("powr", "power")):
        with pytest.raises(TypeError, match=f"did you mean '{suggested}'"):
            cv.evaluate(X, LABELS, metric=distance, **{keyword: 1})


@pytest.mark.parametrize("n_rows", [3, 60])
def test_condensed_distances_error_suggests_squareform(n_rows):
    with pytest.raises(ValueError, match="squareform"):
        cv.silhouette_score(pdist(X[:n_rows]), [0, 0, 1] * (n_rows // 3), metric="precomputed")


@pytest.mark.parametrize(
    ("module", "package"),
    [("yaml", "pyyaml"), ("pyarrow.parquet", "pyarrow"), ("cupy", "cupy-cuda12x")],
)
def test_missing_extra_error_names_the_pip_package(module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"run pip install {package}[. ]"):
        import_extra(module, "some", "This")
