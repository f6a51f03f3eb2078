"""scikit-learn's own tests of its clustering metrics, as installed, run on the drop-in."""

import importlib.util
import re
from unittest import mock

import pytest
from sklearn.metrics import cluster

import gpu_clustval.sklearn as drop_in

pytest.importorskip("sklearn", minversion="1.9")  # older ones test keywords that are gone

REPLACED = {name: getattr(drop_in, name) for name in drop_in.__all__ if hasattr(cluster, name)}
# These call only scikit-learn's own helpers, or its switch for other array libraries.
EXCLUDED_TESTS = re.compile(
    "generalized_average|entropy|expected_mutual_info|check_clustering|array_api"
)


def import_with_drop_in(name):
    spec = importlib.util.find_spec(f"sklearn.metrics.cluster.tests.{name}")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.multiple(cluster, **REPLACED):
        spec.loader.exec_module(module)
    return module


supervised, common = map(import_with_drop_in, ("test_supervised", "test_common"))
globals().update(
    (name, test)
    for module in (supervised, common)
    for name, test in vars(module).items()
    if name.startswith("test_") and not EXCLUDED_TESTS.search(name)
)


def test_imported_tests_call_drop_in():
    called = [
        *supervised.score_funcs,
        *common.SUPERVISED_METRICS.values(),
        supervised.contingency_matrix,
        supervised.pair_confusion_matrix,
        supervised.homogeneity_completeness_v_measure,
    ]
    assert {function.__module__ for function in called} == {"gpu_clustval.sklearn._supervised"}
