"""Matched accuracy and purity."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from sklearn.metrics.cluster import contingency_matrix

import gpu_clustval as cv
from gpu_clustval._indices.agreement import matching
from tests.indices.agreement.test_agreement import make_labelings


def solve_dense_assignment(matrix):
    return matrix[linear_sum_assignment(matrix, maximize=True)].sum()


@pytest.mark.parametrize("solve", [matching._solve_assignment, matching._solve_dual])
@given(
    st.integers(1, 12),
    st.integers(1, 12),
    st.sampled_from([1, 3, 50, 10**12]),
    st.floats(0.05, 1),
    st.integers(0, 999),
)
def test_matching_has_maximum_weight(solve, n_rows, n_columns, heaviest, density, seed):
    rng, shape = np.random.default_rng(seed), (n_rows, n_columns)
    matrix = rng.integers(1, heaviest + 1, shape) * (rng.random(shape) < density)
    matrix[-1, -1] = heaviest
    cells = matrix.nonzero()
    assert solve(*cells, matrix[cells]) == solve_dense_assignment(matrix)


@pytest.mark.parametrize(("k_true", "k_predicted"), [(1, 5), (7, 3), (60, 90)])
def test_scores_match_definitions(k_true, k_predicted, backend_name):
    true, predicted = make_labelings(600, k_true, k_predicted)
    matrix = contingency_matrix(true, predicted)
    pair = [f"class {label}" for label in true], predicted
    assert (
        cv.matched_accuracy_score(*pair, backend=backend_name)
        == solve_dense_assignment(matrix) / 600
    )
    assert cv.purity_score(*pair, backend=backend_name) == matrix.max(axis=0).sum() / 600


def test_matching_is_not_greedy():
    true, predicted = [0] * 5 + [1] * 2, [0, 0, 0, 1, 1, 0, 0]
    assert cv.matched_accuracy_score(true, predicted) == 4 / 7
    assert cv.purity_score(true, predicted) == 5 / 7


def test_noise_keyword_excludes_rows():
    pair = [0, 0, 1, 1, 2], [0, -1, 1, -1, -1]
    assert (cv.purity_score(*pair), cv.matched_accuracy_score(*pair)) == (0.6, 0.6)
    assert cv.purity_score(*pair, noise=-1) == cv.matched_accuracy_score(*pair, noise=-1) == 1


def test_chain_of_50000_clusters():
    true = np.arange(200_000) // 4
    assert cv.matched_accuracy_score(true, np.roll(true, 2)) == 0.5
    assert cv.purity_score(true, np.roll(true, 1)) == 0.75


def test_shuffled_grid_with_tied_counts():
    rng, (x, y) = np.random.default_rng(0), np.indices((446, 446)).reshape(2, -1)
    true, predicted = (
        rng.permutation(224**2)[(x + shift) // 2 * 224 + (y + shift) // 2] for shift in (0, 1)
    )
    assert cv.matched_accuracy_score(true, predicted) == 0.25


def test_evaluate_reports_purity_and_matched_accuracy():
    X, labels = [0, 1, 2, 10, 11, 20, 21], [0, 0, 0, 1, 1, 2, 2]
    indices = ["silhouette", "purity", "matched_accuracy"]
    scores = cv.evaluate(X, labels, indices=indices, truth=list("aaabbbb")).scores
    assert (scores["purity"], scores["matched_accuracy"]) == (1, 5 / 7)
