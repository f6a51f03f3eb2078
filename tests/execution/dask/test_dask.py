"""Dask input, on the local schedulers and on a cluster of worker processes on loopback."""

import json
import os

import numpy as np
import pytest

pytest.importorskip("dask")

import dask
import dask.array as da
from distributed import Client, LocalCluster

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from gpu_clustval._indices.silhouette import driver
from tests.solvers import SOLVERS, compute_silhouette_by
from tests.support import (
    assert_main_indices,
    assert_silhouette,
    make_blobs,
    make_irregular_clusters,
)

pytestmark = pytest.mark.xdist_group("dask")
X, LABELS = make_irregular_clusters(400, 6)


def make_dask_array(array, rows):
    return da.from_array(array, chunks=(rows, *(4,) * (array.ndim - 1)))


@pytest.fixture
def in_threads():
    with dask.config.set(scheduler="threads", num_workers=3):
        yield


@pytest.fixture(scope="module")
def cluster():
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(**options) as local:
        yield local


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected:
        connected.wait_for_workers(2, timeout=60)
        yield connected


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_rows_and_labels_may_have_different_chunks(in_threads, either_dask_route, metric):
    assert_main_indices(
        make_dask_array(X, 90), X, LABELS, make_dask_array(LABELS, 37), metric=metric
    )


@pytest.mark.parametrize("path", SOLVERS)
def test_every_solver(in_threads, path):
    metric = "manhattan" if path == "prefix_sums" else "euclidean"
    names = np.array(["-1" if label < 0 else f"c{label}" for label in LABELS])
    result = compute_silhouette_by(
        path, make_dask_array(X, 90), make_dask_array(names, 150), metric=metric
    )
    assert isinstance(result.samples, da.Array) and isinstance(result.neighbor, da.Array)
    assert_silhouette(result, X, LABELS, metric)
    assert np.array_equal(
        result.neighbor.compute(), cv.silhouette(X, names, metric=metric).neighbor
    )


def test_chunks_of_unknown_and_zero_length(in_threads, either_dask_route):
    keep = (np.arange(400) // 50 != 3) & (X[:, 0] > -2)
    rows, labels = (
        make_dask_array(X, 50)[make_dask_array(keep, 50)],
        make_dask_array(LABELS, 50)[make_dask_array(keep, 50)],
    )
    assert_main_indices(rows, X[keep], LABELS[keep], labels)
    assert np.isnan(rows.shape[0])


def test_weights_samples_and_the_other_indices(in_threads, either_dask_route):
    weights = np.where(LABELS == 9, 0, np.arange(400) % 3)
    for index in (cv.silhouette_score, cv.davies_bouldin_score, cv.simplified_silhouette_score):
        expected = index(X, LABELS, sample_weight=weights)
        assert index(
            make_dask_array(X, 90), LABELS, sample_weight=make_dask_array(weights, 70)
        ) == pytest.approx(expected, rel=1e-10)
    assert cv.dunn_score(make_dask_array(X, 90), LABELS) == pytest.approx(
        cv.dunn_score(X, LABELS), rel=1e-10
    )
    for rows in (X, make_dask_array(X, 90)):
        assert cv.silhouette_score(
            rows, make_dask_array(LABELS, 33), sample_size=20, random_state=0
        ) == pytest.approx(
            cv.silhouette_score(X, LABELS, sample_size=20, random_state=0), abs=1e-12
        )
    other = np.roll(LABELS, 1) % 5
    for second in (other, make_dask_array(other, 170)):
        assert cv.adjusted_mutual_info_score(
            make_dask_array(LABELS, 33), second
        ) == cv.adjusted_mutual_info_score(LABELS, other)


def test_cupy_chunks(device):
    import cupy

    chunks = [dask.delayed(cupy.asarray)(part) for part in np.split(X, 4)]
    rows = da.concatenate([da.from_delayed(c, (100, 6), meta=cupy.empty((0, 6))) for c in chunks])
    with dask.config.set(scheduler="synchronous", num_workers=2):
        result = cv.evaluate(rows, LABELS)
        assert result.backend == "cupy"
        assert_silhouette(result.silhouette, X, LABELS)
        assert_silhouette(compute_silhouette_by("covariances", rows, LABELS), X, LABELS)


def test_pruned_rows_are_not_transferred_and_a_large_cluster_is_split(in_threads, monkeypatch):
    query_counts, sizes, select_queries = [], [], driver._Steps.select_queries

    def count_queries(self, handle, *rest):
        queries = select_queries(self, handle, *rest)
        query_counts.append(len(queries.rows))
        sizes.append(handle.load().n_rows)
        return queries

    monkeypatch.setattr(driver._Steps, "select_queries", count_queries)
    rows, labels = make_blobs(30_000, 2, 100, spread=100)
    rows[labels < 50], labels[labels < 50] = make_blobs(15_000, 2, 1)[0], 0
    assert cv.silhouette_score(make_dask_array(rows, 7000), labels) == pytest.approx(
        cv.silhouette_score(rows, labels), abs=1e-12
    )
    assert sum(query_counts) < 1.3 * 30_000 and max(sizes) <= 10_000


@pytest.mark.parametrize(
    "call",
    [
        lambda rows: cv.dbcv_score(rows, LABELS),
        lambda rows: cv.select_k(rows, range(2, 4)),
        lambda rows: cv.silhouette_score(rows, LABELS, metric="precomputed"),
    ],
)
def test_non_distributed_computations_are_rejected(in_threads, call):
    with pytest.raises(ValueError, match="cannot be distributed"):
        call(make_dask_array(X, 90))


def test_errors_name_the_global_row_index(in_threads, either_dask_route):
    invalid = X.copy()
    invalid[333, 5] = np.nan
    with pytest.raises(ValueError, match="first in row 333"):
        cv.davies_bouldin_score(make_dask_array(invalid, 90), LABELS)
    with pytest.raises(ValueError, match=r"\(400, 6\).*\(399,\)"):
        cv.davies_bouldin_score(make_dask_array(X, 90), make_dask_array(LABELS[1:], 90))


def assert_on_worker(block, client_process):
    assert not block.size or os.getpid() != client_process
    return block


def test_workflows_on_a_cluster(client):
    values, labels = make_blobs(12_000, 16, 20, spread=1, dtype=np.float32)
    labels[:500] = -1
    rows = make_dask_array(values, 5000).map_blocks(assert_on_worker, os.getpid(), dtype=np.float32)
    result, expected = (
        cv.evaluate(
            inputs, make_dask_array(labels, 4000), truth=labels // 2, ids=np.arange(12_000) * 2
        )
        for inputs in (rows, values)
    )
    assert result.scores == pytest.approx(expected.scores, rel=1e-6, abs=1e-6)
    np.testing.assert_allclose(result.silhouette.samples, expected.silhouette.samples, atol=2e-5)
    assert result.suspects["id"].tolist() == expected.suspects["id"].tolist()
    candidates = {"all": np.abs(labels), "some": labels}
    result, expected = (
        cv.compare(inputs, candidates, indices="davies_bouldin") for inputs in (rows, values)
    )
    np.testing.assert_allclose(
        result.table["davies_bouldin_charged"], expected.table["davies_bouldin_charged"], rtol=1e-6
    )
    np.testing.assert_array_equal(result.ari, expected.ari)
    monitor = cv.DriftMonitor(rows, labels)
    assert (monitor.check(rows).status, monitor.check(rows + 3, labels).status) == (
        "ok",
        "critical",
    )
    estimates = [
        cv.estimate_silhouette(inputs, labels, 0.01, random_state=0) for inputs in (rows, values)
    ]
    assert estimates[0].score == pytest.approx(estimates[1].score, abs=1e-6)


def test_command_with_scheduler_flag(cluster, tmp_path, capsys):
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", LABELS)
    files = [str(tmp_path / name) for name in ("x.npy", "y.npy")]
    assert (
        main(
            [
                "score",
                *files,
                "--scheduler",
                cluster.scheduler_address,
                "--json",
                "--samples",
                str(tmp_path / "s.npy"),
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["scores"] == pytest.approx(
        cv.evaluate(X, LABELS).scores
    )
    np.testing.assert_allclose(
        np.load(tmp_path / "s.npy"), cv.silhouette_samples(X, LABELS), atol=1e-10
    )


def install_crash_hook(marker):
    """Make the first inter-cluster search on any worker exit its process, losing its partitions."""
    search = driver._Steps.solve_other

    def solve_other(*arguments):
        try:
            os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return search(*arguments)
        os._exit(1)

    driver._Steps.solve_other = solve_other


def test_result_is_correct_after_a_worker_is_killed(client, tmp_path):
    values, labels = make_blobs(20_000, 8, 30, dtype=np.float32)
    client.run(install_crash_hook, str(tmp_path / "died"))
    result = cv.silhouette(make_dask_array(values, 3000), make_dask_array(labels, 5000))
    assert (tmp_path / "died").exists()
    np.testing.assert_allclose(result.samples, cv.silhouette_samples(values, labels), atol=2e-5)
