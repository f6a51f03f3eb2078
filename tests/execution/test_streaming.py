"""Results are the same when the rows do not fit in memory."""

import shutil
import tempfile
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import scipy.spatial  # here, so that its import is in no peak of memory

import gpu_clustval as cv
from gpu_clustval._execution import partitions as parts
from gpu_clustval._indices.silhouette import driver
from gpu_clustval._inputs.rows import ArrayRows
from tests.emulation import emulate_cupy
from tests.optional import h5py, zarr
from tests.solvers import SOLVERS, compute_score_by, compute_silhouette_by
from tests.support import assert_silhouette, make_blobs, make_irregular_clusters

X, LABELS = make_irregular_clusters(3000, 100, np.float32)
SMALL_LIMIT = {"memory_limit": "1MB"}


class CountedRows(ArrayRows):
    """Rows that can only be read in blocks, as a file's are."""

    in_memory = False

    def __init__(self, array):
        super().__init__(array)
        self.spans = []

    def read(self, start, stop):
        self.spans.append((start, stop))
        return super().read(start, stop)


def store_rows(kind, directory):
    if kind == "memmap":
        np.save(directory / "x.npy", X)
        return np.load(directory / "x.npy", mmap_mode="r")
    if kind == "shards":
        for i, shard in enumerate(np.array_split(X, 11)):
            np.save(directory / f"part{i:02}.npy", shard)
        return directory
    if kind == "parquet":
        column = pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])
        pq.write_table(pa.table({"vector": column}), directory / "x.parquet", row_group_size=700)
        return directory / "x.parquet"
    if kind == "hdf5":
        return h5py.File(directory / "x.h5", "w").create_dataset("x", data=X)
    return zarr.array(X, chunks=(500, 100)) if kind == "zarr" else X


@pytest.mark.parametrize("kind", ["array", "memmap", "shards", "parquet", "hdf5", "zarr"])
def test_every_source_gives_the_in_memory_report(kind, tmp_path):
    expected, actual = (
        cv.evaluate(X, LABELS),
        cv.evaluate(store_rows(kind, tmp_path), LABELS, **SMALL_LIMIT),
    )
    assert actual.scores == pytest.approx(expected.scores, rel=1e-6)
    np.testing.assert_allclose(actual.silhouette.samples, expected.silhouette.samples, atol=2e-6)
    assert np.array_equal(actual.silhouette.neighbor, expected.silhouette.neighbor)


@pytest.mark.parametrize("path", [*SOLVERS, "columns"])
@pytest.mark.parametrize("source", [np.asarray, CountedRows])
def test_every_solver_across_partitions(path, source, monkeypatch, backend_name):
    monkeypatch.setattr(parts, "_SINGLE_PARTITION_FRACTION", 1e-4)
    monkeypatch.setattr(
        parts, "_PARTITION_FRACTION", 0.006
    )  # about 70 rows, so the largest cluster is cut
    rows, labels = make_irregular_clusters(300, 6)
    metric, weights = (
        "manhattan" if path in ("prefix_sums", "columns") else "euclidean",
        np.arange(300) % 2 + 1,
    )
    options = {"metric": metric, "backend": backend_name, **SMALL_LIMIT}
    monkeypatch.setattr("gpu_clustval._execution.preparation._RESIDENT_FRACTION", 0)
    assert_silhouette(
        compute_silhouette_by(path, source(rows), labels, **options), rows, labels, metric
    )
    repeated = cv.silhouette_score(
        rows.repeat(weights, axis=0), labels.repeat(weights), metric=metric
    )
    assert compute_score_by(
        path, source(rows), labels, sample_weight=weights, **options
    ) == pytest.approx(repeated, abs=1e-12)


@pytest.mark.parametrize("index", [cv.dunn_score, cv.dbcv_score, cv.simplified_silhouette_score])
def test_other_indices_across_partitions(index):
    rows, labels = make_blobs(3000, 60, 20, spread=0.7)
    assert index(CountedRows(rows), labels, **SMALL_LIMIT) == pytest.approx(
        index(rows, labels), rel=1e-10
    )


def test_dunn_with_a_cluster_split_across_partitions():
    assert cv.dunn_score(X, LABELS, **SMALL_LIMIT) == pytest.approx(
        cv.dunn_score(X, LABELS), rel=1e-10
    )


@pytest.mark.parametrize(
    ("call", "passes"),
    [
        (cv.calinski_harabasz_score, 1),
        (cv.inertia, 1),
        (cv.davies_bouldin_score, 2),
        (lambda *a, **o: cv.silhouette_score(*a, metric="cosine", **o), 2),
        (lambda *a, **o: cv.estimate_silhouette(*a, tolerance=0.02, random_state=0, **o), 5),
        (lambda *a, **_: cv.DriftMonitor(X, LABELS, memory_limit="10MB").check(*a), 3),
        (lambda rows, *_, **__: cv.DriftMonitor(X, LABELS, memory_limit="10MB").check(rows), 4),
    ],
)
def test_pass_count_and_sequential_reads(call, passes, monkeypatch):
    monkeypatch.setattr("gpu_clustval._execution.preparation._RESIDENT_FRACTION", 0)
    rows = CountedRows(X)
    call(rows, LABELS, **SMALL_LIMIT)
    offsets, stops = np.array(rows.spans).T
    assert (stops - offsets).sum() == passes * len(X)
    assert np.array_equal(offsets[1:], stops[:-1] % len(X))


def measure_peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("index", "options"),
    [
        (cv.evaluate, {}),
        (cv.evaluate, {"metric": "cosine"}),
        (cv.estimate_silhouette, {"tolerance": 0.01}),
        (cv.dunn_score, {}),
        (cv.dbcv_score, {}),
    ],
)
def test_peak_memory_on_the_host(index, options):
    rows, labels = make_blobs(45_000, 256, 150, spread=4, dtype=np.float32)
    assert (
        measure_peak_bytes(lambda: index(rows, labels, memory_limit="32MB", **options))
        < 1.25 * 32e6
    )


@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_compact_dtypes_are_converted_in_partitions(dtype, monkeypatch):
    monkeypatch.setattr(parts, "_SMALL_PARTITION_BYTES", 0)
    rows, labels = make_blobs(100_000, 256, 400, spread=5, dtype=dtype)
    assert (
        measure_peak_bytes(lambda: cv.silhouette_score(rows, labels, n_jobs=1))
        < 0.8 * 4 * rows.size
    )


def test_sparse_rows_are_not_densified_at_once():
    rows = scipy.sparse.random(2000, 100_000, 3e-4, "csr", random_state=np.random.default_rng(0))
    for metric in ("euclidean", "cosine", "manhattan"):
        assert (
            measure_peak_bytes(lambda m=metric: cv.evaluate(rows, np.arange(2000) % 4, metric=m))
            < 150e6
        )


@pytest.mark.parametrize("limit", [None, "1MB"])
def test_host_rows_larger_than_the_device(device, limit):
    rows, labels = make_blobs(600, 500, 12)
    with emulate_cupy(memory_bytes=2_000_000) as small:
        actual = cv.evaluate(rows, labels, backend="cupy", memory_limit=limit)
        assert small.peak_bytes < (1.25e6 if limit else rows.nbytes)
        assert small.live_bytes == 0
    assert actual.scores == pytest.approx(cv.evaluate(rows, labels).scores, rel=1e-10)


def test_device_memory_error_retries_with_smaller_blocks(device, monkeypatch):
    rows, labels = make_blobs(600, 500, 12)
    # As when another process takes the memory that was free a moment ago.
    monkeypatch.setattr(
        "gpu_clustval._backends.cuda.backend.CudaBackend.get_free_memory", lambda _: 20_000_000
    )
    with emulate_cupy(memory_bytes=2_000_000) as small:
        actual = cv.silhouette_score(rows, labels, backend="cupy")
        assert small.live_bytes == small.pooled_bytes == 0
    assert actual == pytest.approx(cv.silhouette_score(rows, labels), abs=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: cv.silhouette_score(np.zeros(50_000), np.arange(50_000) % 2, **SMALL_LIMIT),
            "3.2 MB for the labels",
        ),
        (
            lambda: cv.davies_bouldin_score(X, np.arange(3000) // 2, **SMALL_LIMIT),
            "7.2 MB for 1500 centroids",
        ),
        (
            lambda: cv.davies_bouldin(
                X[:, 0], np.arange(3000) // 2, similarity=True, **SMALL_LIMIT
            ),
            "18 MB",
        ),
        (lambda: cv.dbcv_score(X, LABELS, **SMALL_LIMIT), "to hold a cluster"),
        (lambda: cv.davies_bouldin_score(np.broadcast_to(0.0, (2**31, 1)), [0]), "2147483648 rows"),
    ],
)
def test_oversized_job_error_states_the_required_size(call, message):
    with pytest.raises(cv.JobTooLargeError, match=message):
        call()


def test_spill_checks_free_disk_space(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(cv.JobTooLargeError, match=r"needs 1\.\d+ MB of disk.*TMPDIR"):
        cv.silhouette_score(CountedRows(X), LABELS, **SMALL_LIMIT)


def test_spill_file_is_deleted_after_an_interrupt(monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **_: files.append(make(dir=tmp_path)) or files[0]
    )
    monkeypatch.setattr(driver, "solve_by_pruning", interrupt)
    with pytest.raises(KeyboardInterrupt):
        compute_score_by("pruned", CountedRows(X), LABELS, **SMALL_LIMIT)
    assert files[0].closed and not list(tmp_path.iterdir())
