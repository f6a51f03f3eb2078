"""Agreement between two labelings."""

from fractions import Fraction
from math import comb

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import gpu_clustval as cv
from gpu_clustval._indices.agreement.contingency import Contingency

NAMES = [f"{name}_score" for name, index in cv.INDICES.items() if index.needs_truth]
NAMES = [name for name in NAMES if name not in ("matched_accuracy_score", "purity_score")]
for_each_index = pytest.mark.parametrize("name", NAMES)


def make_labelings(n, k_true, k_predicted, seed=0):
    rng = np.random.default_rng(seed)
    true = rng.integers(-1, k_true, n)
    return true, np.where(
        rng.random(n) < 0.6, true % k_predicted, rng.integers(k_predicted, size=n)
    )


@for_each_index
@given(st.integers(8, 400), st.integers(1, 30), st.integers(2, 30), st.integers(0, 99))
def test_matches_scikit_learn(name, n, k_true, k_predicted, seed):
    pair = make_labelings(n, k_true, k_predicted, seed)
    assert getattr(cv, name)(*pair) == pytest.approx(getattr(metrics, name)(*pair), abs=1e-10)


@for_each_index
@pytest.mark.parametrize("k", [4, 200])
def test_string_labels_match_scikit_learn_on_each_backend(name, k, backend_name):
    true, predicted = make_labelings(500, k, k + 1)
    actual = getattr(cv, name)([f"c{label}" for label in true], predicted, backend=backend_name)
    assert type(actual) is float
    assert actual == pytest.approx(getattr(metrics, name)(true, predicted), abs=1e-10)


@for_each_index
@pytest.mark.parametrize(
    "pair",
    [
        ([0] * 4, [7] * 4),
        ([0] * 4, [0, 1, 2, 3]),
        ([0, 1, 2, 3], [3, 2, 1, 0]),
        ([0], [0]),
        ([0, 0, 1, 1], [0, 1, 0, 1]),
    ],
)
def test_degenerate_labelings_match_scikit_learn(name, pair):
    assert getattr(cv, name)(*pair) == pytest.approx(getattr(metrics, name)(*pair), abs=1e-12)


@pytest.mark.parametrize("method", ["min", "max", "geometric"])
def test_average_method_and_beta_match_scikit_learn(method):
    pair = make_labelings(300, 5, 9)
    for name in ("normalized_mutual_info_score", "adjusted_mutual_info_score"):
        actual, expected = (getattr(m, name)(*pair, average_method=method) for m in (cv, metrics))
        assert actual == pytest.approx(expected, abs=1e-10)
    actual, expected = (
        m.homogeneity_completeness_v_measure(*pair, beta=2.5) for m in (cv, metrics)
    )
    assert actual == pytest.approx(expected)


def test_noise_keyword_excludes_rows():
    true, predicted = make_labelings(300, 5, 5)
    kept = (true != -1) & (predicted != 2) & (true != 2)
    expected = metrics.adjusted_rand_score(true[kept], predicted[kept])
    assert cv.adjusted_rand_score(true, predicted, noise=[-1, 2]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (([], []), "(?i)empty|no labels"),
        (([0, 1], [0, 1, 1]), r"\(2,\).*\(3,\)"),
        (([0.5, 1], [0, 1]), "whole|fraction"),
    ],
)
def test_invalid_labelings_raise(pair, message):
    with pytest.raises(ValueError, match=message):
        cv.adjusted_rand_score(*pair)


def test_counts_of_a_billion_rows_keep_precision():
    counts = np.array([[700_000_001, 3], [299_999_990, 1_000_006]])
    table = Contingency(*np.indices((2, 2)).reshape(2, -1), counts.ravel())
    both, true, predicted = (
        sum(comb(int(c), 2) for c in subset)
        for subset in (counts.ravel(), counts.sum(1), counts.sum(0))
    )
    chance = Fraction(true * predicted, comb(table.total, 2))
    assert cv.INDICES["adjusted_rand"].score(table) == float(
        (both - chance) / (Fraction(true + predicted, 2) - chance)
    )
    # At this size the expected mutual information is (2 - 1)^2 / 2n.
    adjusted, reference_score = (
        cv.INDICES[f"{name}_mutual_info"].score(table) for name in ("adjusted", "normalized")
    )
    assert 0 < reference_score - adjusted < 3e-9


def test_100000_clusters_per_labeling():
    true = np.arange(400_000) // 4
    assert cv.adjusted_rand_score(true, np.roll(true, 1)) == pytest.approx(0.5, abs=1e-4)
    assert cv.adjusted_mutual_info_score(
        true, np.random.default_rng(0).permutation(true)
    ) == pytest.approx(0, abs=1e-4)
