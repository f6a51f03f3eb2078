import gc
import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gpu_clustval._backends.cuda import self_test as cuda_self_check
from gpu_clustval._execution import preparation
from tests.emulation.fixtures import backend_name, device, skip_outside_ci  # noqa: F401
from tests.optional import Missing

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def self_tests():
    """Enables the kernels' first-use self-test in emulation. On a GPU it always runs."""


@pytest.fixture(autouse=True)
def _skip_self_tests(request, monkeypatch):
    """Each test gets a fresh emulated device, and many assert on its launch counts."""
    is_on_gpu = request.node.get_closest_marker("cuda")
    if "self_tests" not in request.fixturenames and not is_on_gpu:
        monkeypatch.setattr(cuda_self_check, "run_self_test", lambda *_: None)


@pytest.fixture
def gathering():
    """Restores the default of gathering small Dask input into local memory."""


@pytest.fixture(autouse=True)
def _keep_dask_distributed(request, monkeypatch):
    """The tests' Dask input is small, and stands in for input that is too large to gather."""
    if "gathering" not in request.fixturenames:
        monkeypatch.setattr(preparation, "_GATHERED_FRACTION", 0)


@pytest.fixture(params=["distributed", "gathered"])
def either_dask_route(request, monkeypatch, gathering):
    if request.param == "distributed":
        monkeypatch.setattr(preparation, "_GATHERED_FRACTION", 0)


@pytest.fixture
def public_data():
    """The directory of published data sets, which are not shipped. docs/accuracy.md lists them."""
    directory = os.environ.get("GPU_CLUSTVAL_PUBLIC_DATA")
    if not directory:
        pytest.skip("GPU_CLUSTVAL_PUBLIC_DATA is not set")
    return Path(directory)


def _get_parameters(item):
    return item.callspec.params.values() if hasattr(item, "callspec") else ()


def pytest_collection_finish():
    """Exclude the imported libraries and the collected tests from garbage collection."""
    gc.freeze()


def pytest_itemcollected(item):
    """Mark the parametrizations that need a real GPU, for `-m cuda`."""
    if any(isinstance(value, str) and value == "cuda" for value in _get_parameters(item)):
        item.add_marker("cuda")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every library is installed, so a skip by `importorskip` would hide untested code."""
    report = yield
    is_skip = report.skipped and isinstance(report.longrepr, tuple)
    if is_skip and os.environ.get("CI") == "true" and "could not import" in report.longrepr[2]:
        report.outcome, report.longrepr = "failed", f"CI=true forbids this: {report.longrepr[2]}"
    return report


pytest_make_collect_report = pytest_runtest_makereport


def pytest_runtest_setup(item):
    for value in _get_parameters(item):
        if isinstance(value, Missing):
            value.skip()


@pytest.fixture
def torch():
    skip_outside_ci(None if importlib.util.find_spec("torch") else "torch is not installed")
    return importlib.import_module("torch")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
