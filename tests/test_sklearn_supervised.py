"""The drop-in's supervised indices match scikit-learn's."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.metrics import cluster

import gpu_clustval.sklearn as drop_in
from tests.indices.agreement.test_agreement import make_labelings

SHARED = [name for name in drop_in.__all__ if hasattr(cluster, name)]
COUNTING = ["rand_score", "fowlkes_mallows_score", "pair_confusion_matrix", "contingency_matrix"]


@pytest.mark.parametrize("name", SHARED)
def test_signature_includes_scikit_learn_parameters(name):
    actual = inspect.signature(getattr(drop_in, name)).parameters
    for expected in inspect.signature(getattr(cluster, name)).parameters.values():
        if expected.kind is not expected.VAR_KEYWORD:
            assert actual[expected.name].kind == expected.kind
            assert actual[expected.name].default == expected.default
    assert pickle.loads(pickle.dumps(getattr(drop_in, name))) is getattr(drop_in, name)


@pytest.mark.parametrize("name", [*COUNTING, "mutual_info_score"])
@pytest.mark.parametrize("k", [1, 4, 200])
def test_values_and_types(name, k, backend_name):
    pair = make_labelings(500, k, k + 1)
    actual, expected = (
        getattr(drop_in, name)(*pair, backend=backend_name),
        getattr(cluster, name)(*pair),
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-14, strict=True)


@pytest.mark.parametrize("name", COUNTING)
def test_empty_labels_match_scikit_learn(name):
    np.testing.assert_array_equal(getattr(drop_in, name)([], []), getattr(cluster, name)([], []))


def test_contingency_matrix_sorts_categories():
    true = pd.Categorical(list("bcabbc"), categories=list("czba"))
    predicted = ["10", "9", "9", "9", "2", "10"]
    expected = cluster.contingency_matrix(true, predicted)
    np.testing.assert_array_equal(drop_in.contingency_matrix(true, predicted), expected)


@pytest.mark.parametrize(
    "keywords", [{"eps": 0}, {"eps": 0.5}, {"dtype": np.float32}, {"sparse": True, "dtype": "i4"}]
)
def test_contingency_matrix_keywords(keywords):
    pair = make_labelings(100, 3, 5)
    actual, expected = (
        module.contingency_matrix(*pair, **keywords) for module in (drop_in, cluster)
    )
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
    assert abs(actual - expected).max() == 0
    assert drop_in.mutual_info_score(None, None, contingency=actual) == pytest.approx(
        cluster.mutual_info_score(*pair)
    )


def test_sparse_interface_selects_sparse_arrays():
    if "sparse_interface" not in sklearn.get_config():
        pytest.skip("this scikit-learn has sparse matrices only")
    with sklearn.config_context(sparse_interface="sparray"):
        actual, expected = (m.contingency_matrix([0], [0], sparse=True) for m in (drop_in, cluster))
    assert type(actual) is type(expected)


@pytest.mark.parametrize("counts", [[1, 2], [[1, -1]], [[np.nan, 1]], [[0, 0]]])
def test_invalid_contingency_raises(counts):
    with pytest.raises(ValueError, match="matrix of counts"):
        drop_in.mutual_info_score(None, None, contingency=counts)
