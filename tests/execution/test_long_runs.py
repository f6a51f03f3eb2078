"""An exact silhouette that will take over a minute announces its duration."""

import sys
from types import SimpleNamespace

import pytest

import gpu_clustval as cv
from gpu_clustval._execution import progress
from tests.support import make_blobs


@pytest.fixture
def clock(monkeypatch):
    """Each read of the clock advances it by `step` seconds."""
    clock = SimpleNamespace(now=0.0, step=0.0)

    def monotonic():
        clock.now += clock.step
        return clock.now

    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=monotonic))
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    return clock


@pytest.mark.parametrize(("seconds", "expected_seconds"), [(50, None), (70, 3), (7200, 72)])
def test_duration_is_announced_once_and_early(clock, capsys, seconds, expected_seconds):
    reporter, notice_times = progress.Progress(True), []
    for _ in range(2):  # as for two candidates of a comparison
        progress_callback, start_time = (
            reporter.add_forecast(progress.ignore_progress, "The work", "Hurry."),
            clock.now,
        )
        for _ in range(100):
            clock.now += seconds / 100
            progress_callback(0.01)
            if capsys.readouterr().err:
                notice_times.append(clock.now - start_time)
    assert notice_times == (
        [] if expected_seconds is None else [pytest.approx(expected_seconds, abs=0.7)]
    )


@pytest.mark.parametrize("function", [cv.silhouette_score, cv.evaluate])
@pytest.mark.parametrize(
    ("terminal", "requested", "count"), [(True, None, 1), (False, None, 0), (True, False, 0)]
)
def test_announcement_names_tolerance_on_a_terminal(
    clock, capsys, monkeypatch, function, terminal, requested, count
):
    clock.step = 100
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    function(*make_blobs(4000, 8, 3, spread=0), progress=requested)
    printed = capsys.readouterr().err
    assert printed.count("tolerance=0.001") == printed.count("--tolerance 0.001") == count


@pytest.mark.parametrize(("long_seconds", "count"), [(60, 0), (1e-6, 1)])
def test_dask_duration_is_forecast_by_the_cost_model(capsys, monkeypatch, long_seconds, count):
    da = pytest.importorskip("dask.array")
    monkeypatch.setattr(progress, "MIN_ANNOUNCED_SECONDS", long_seconds)
    X, labels = make_blobs(600, 8, 3, spread=0)
    cv.silhouette_score(da.from_array(X, chunks=(300, 8)), labels, progress=True)
    assert capsys.readouterr().err.count("tolerance=0.001") == count
