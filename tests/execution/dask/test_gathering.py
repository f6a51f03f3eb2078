"""Dask input that fits in memory is computed once, if no cluster would share the work."""

import numpy as np
import pytest

pytest.importorskip("dask")

import dask
import dask.array as da
from distributed import Client

import gpu_clustval as cv
from tests.support import assert_silhouette, make_blobs

pytestmark = pytest.mark.usefixtures("gathering")
X, LABELS = make_blobs(2000, 16, 4)


def make_counting_array(reads):
    """Return X in four chunks, each of which appends to `reads` when it is computed."""
    chunks = da.from_array(X, (500, -1))
    return chunks.map_blocks(lambda chunk: reads.append(1) or chunk, meta=X[:0])


@pytest.mark.parametrize("scheduler", [None, "threads", "synchronous"])
def test_each_chunk_is_computed_once(scheduler):
    reads = []
    with dask.config.set(scheduler=scheduler):
        report = cv.evaluate(make_counting_array(reads), da.from_array(LABELS, 300))
    assert len(reads) == 4
    assert_silhouette(report.silhouette, X, LABELS)


def test_input_near_the_memory_limit_still_streams():
    reads = []
    score = cv.davies_bouldin_score(make_counting_array(reads), LABELS, memory_limit="1MB")
    assert len(reads) == 8
    assert score == pytest.approx(cv.davies_bouldin_score(X, LABELS))


def test_input_stays_distributed_when_a_client_is_connected():
    options = {"processes": False, "n_workers": 1, "dashboard_address": None}
    with Client(**options), pytest.raises(ValueError, match="cannot be distributed"):
        cv.dbcv_score(da.from_array(X, (500, -1)), LABELS)
    assert cv.dbcv_score(da.from_array(X, (500, -1)), LABELS) == cv.dbcv_score(X, LABELS)


def test_per_row_results_are_lazy_in_the_chunks_of_x():
    rows, selection = (
        make_counting_array([]),
        cv.select_k(X, [3, 4], scale="standard", random_state=0),
    )
    silhouette = cv.silhouette(rows, LABELS)
    scaled = cv.evaluate(rows, LABELS, scale="standard").silhouette.samples
    predicted = selection.predict(rows)
    results = (
        silhouette.samples,
        silhouette.neighbor,
        cv.silhouette_samples(rows, LABELS),
        scaled,
        predicted,
    )
    assert {result.chunks for result in results} == {rows.chunks[:1]}
    assert np.array_equal(predicted.compute(), selection.predict(X))


def test_chunks_with_incorrect_declared_lengths_are_rejected():
    rows = da.from_array(X, (500, -1)).map_blocks(lambda chunk: chunk[1:], meta=X[:0])
    with pytest.raises(ValueError, match="declares the shape"):
        cv.davies_bouldin_score(rows, LABELS)
