"""The scorers behave like scikit-learn's own in model selection."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import metrics
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import DBSCAN, KMeans
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_clustval as cv
from gpu_clustval._indices.registry import INDICES
from gpu_clustval.sklearn import make_cluster_scorer, silhouette_scorer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
LABELS = np.arange(160) % 4
X = 12 * np.eye(4)[LABELS] + RNG.normal(size=(160, 4))
WEIGHTS = RNG.integers(1, 5, len(X))
ALL_ROWS = [(np.arange(len(X)),) * 2]
REPEATED = np.repeat(X, WEIGHTS, axis=0), np.repeat(LABELS, WEIGHTS)


def make_kmeans(k=4):
    return KMeans(k, n_init=2, random_state=0)


class HalvingTransformer(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X / 2


def test_dbcv_scorer_excludes_noise_like_dbcv_score():
    rows = np.vstack([X, RNG.uniform(-30, 30, (12, 4))])
    model = DBSCAN(eps=3).fit(rows)
    assert -1 in model.labels_
    scorer = pickle.loads(pickle.dumps(make_cluster_scorer("dbcv")))
    assert scorer(model, rows) == cv.dbcv_score(rows, model.labels_) > 0.5
    assert silhouette_scorer(model, rows) == pytest.approx(
        metrics.silhouette_score(rows, model.labels_)
    )


def test_pipeline_with_stateless_last_transformer():
    pipeline = make_pipeline(StandardScaler(), "passthrough", HalvingTransformer(), make_kmeans())
    grid = {"kmeans__n_clusters": [2, 4, 6]}
    search = GridSearchCV(pipeline, grid, scoring=silhouette_scorer, cv=2).fit(X)
    assert search.best_params_ == {"kmeans__n_clusters": 4}


def test_nested_search_is_scored_on_clusterer_input():
    rows, grid = X * [1000, 1, 1, 1], {"kmeans__n_clusters": [2, 4]}
    inner = GridSearchCV(
        make_pipeline(StandardScaler(), make_kmeans()), grid, scoring=silhouette_scorer, cv=2
    )
    expected = metrics.silhouette_score(StandardScaler().fit_transform(rows), LABELS)
    for model in (inner, make_pipeline(HalvingTransformer(), inner)):
        actual = cross_validate(model, rows, scoring=silhouette_scorer, cv=ALL_ROWS)
        assert actual["test_score"] == pytest.approx([expected])


def run_weighted_search(model, scoring, **weights):
    search = GridSearchCV(model, {}, scoring=scoring, cv=ALL_ROWS, refit=False)
    return search.fit(X, LABELS, **weights).cv_results_


@pytest.mark.skipif(
    not hasattr(GridSearchCV, "_check_scorers_accept_sample_weight"),
    reason="this scikit-learn passes weights to scorers only under metadata routing",
)
def test_search_passes_weights_to_weighted_scorers():
    scoring = {name: make_cluster_scorer(name) for name in ("silhouette", "davies_bouldin", "dunn")}
    with pytest.warns(UserWarning, match="dunn.*does not support sample_weight"):
        actual = run_weighted_search(make_kmeans(), scoring, sample_weight=WEIGHTS)
    assert [actual[f"mean_test_{name}"][0] for name in scoring] == pytest.approx(
        [
            metrics.silhouette_score(*REPEATED),
            -metrics.davies_bouldin_score(*REPEATED),
            cv.dunn_score(X, LABELS),
        ]
    )


@pytest.mark.parametrize(
    ("request_alias", "rows"), [(True, REPEATED), ("importance", REPEATED), (False, (X, LABELS))]
)
def test_weights_under_metadata_routing(request_alias, rows):
    scorer = make_cluster_scorer()
    with pytest.raises(RuntimeError, match="enable_metadata_routing"):
        scorer.set_score_request(sample_weight=request_alias)
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_kmeans().set_fit_request(sample_weight=True)
        with pytest.raises(UnsetMetadataPassedError):
            run_weighted_search(model, scorer, sample_weight=WEIGHTS)
        scorer.set_score_request(sample_weight=request_alias)
        weights = dict.fromkeys({"sample_weight", request_alias} - {True, False}, WEIGHTS)
        single = run_weighted_search(model, scorer, **weights)["mean_test_score"]
        multimetric = run_weighted_search(model, {"a": scorer, "b": "rand_score"}, **weights)[
            "mean_test_a"
        ]
    assert [*single, *multimetric] == pytest.approx([metrics.silhouette_score(*rows)] * 2)


def test_clusterer_without_predict_is_refitted_with_weights():
    model = DBSCAN(eps=4, min_samples=60)  # reached only with the weights
    assert silhouette_scorer(model, X, sample_weight=pd.Series(WEIGHTS)) == pytest.approx(
        metrics.silhouette_score(*REPEATED)
    )


@pytest.mark.parametrize("name", INDICES)
def test_scorer_declares_whether_index_accepts_weights(name):
    scorer, model = make_cluster_scorer(name), make_kmeans().fit(X)
    if scorer._accept_sample_weight():
        assert scorer(model, X, sample_weight=WEIGHTS) == pytest.approx(scorer(model, REPEATED[0]))
    else:
        with pytest.raises(ValueError, match="no weighted form"):
            scorer(model, X, LABELS, sample_weight=WEIGHTS)


@pytest.mark.parametrize("name", [name for name, index in INDICES.items() if index.needs_truth])
def test_agreement_scorer_compares_with_y(name):
    expected = f"{name}_score"
    if name in ("matched_accuracy", "purity"):  # scikit-learn has neither
        expected = metrics.make_scorer(getattr(cv, expected))
    scoring = {"ours": make_cluster_scorer(name), "theirs": expected}
    actual = cross_validate(make_kmeans(3), X, pd.Series(LABELS).astype(str), scoring=scoring, cv=2)
    assert actual["test_ours"] == pytest.approx(actual["test_theirs"])
    with pytest.raises(ValueError, match="true labels as y"):
        scoring["ours"](make_kmeans().fit(X), X)


@pytest.mark.parametrize(
    "options",
    [
        {"metric": "cosin"},
        {"nois": -1},
        {"backend": "gpu"},
        {"memory_limit": "lots"},
        {"sample_weight": WEIGHTS},
        {"index": "ari", "metric": "cosine"},
    ],
)
def test_invalid_option_raises_when_scorer_is_created(options):
    with pytest.raises((TypeError, ValueError), match=list(options)[-1]):
        make_cluster_scorer(**options)


def test_id_like_column_is_scored_as_feature():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(id=np.arange(len(X)))
    model = make_kmeans().fit(frame)
    assert silhouette_scorer(model, frame) == pytest.approx(
        metrics.silhouette_score(frame, model.labels_)
    )
