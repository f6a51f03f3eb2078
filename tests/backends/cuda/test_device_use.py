"""How the CUDA backend uses a device: transfers, memory, launches and waits. All are emulated."""

import numpy as np
import pytest

from gpu_clustval._backends.base import QueryList, SortedRows
from gpu_clustval._backends.cuda import costs as cuda_costs
from gpu_clustval._backends.cuda import launcher as cuda_launcher
from gpu_clustval._backends.cuda.backend import CudaBackend
from gpu_clustval._backends.cuda.reductions import plan as cuda_plan
from gpu_clustval._backends.cuda.reductions import tiles as cuda_tiles
from tests.backends import reference
from tests.backends.cases import (
    EUCLIDEAN,
    assert_close,
    check_cross_sums,
    check_reduce_to_clusters,
    compute_offsets,
    make_normal_rows,
    make_query_list,
    make_sorted_rows,
    move_to_backend,
)


def save_and_map(rows, directory):
    np.save(directory / "rows.npy", rows)
    return np.load(directory / "rows.npy", mmap_mode="r")


LAYOUTS = {
    "c order": lambda rows, _: rows,
    "fortran order": lambda rows, _: np.asfortranarray(rows),
    "strided": lambda rows, _: rows[::-1, ::2],
    "rows longer than a chunk": lambda rows, _: rows.reshape(3, -1),
    "big-endian": lambda rows, _: rows.astype(">f4"),
    "booleans": lambda rows, _: rows.ravel() > 0,
    "read-only file": save_and_map,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_chunked_upload_supports_every_layout(device, tmp_path, layout):
    host = LAYOUTS[layout](make_normal_rows(999, 50), tmp_path)
    backend = CudaBackend(scratch_bytes=1 << 16)
    with backend.activate():
        first, second = backend.asarray(host), backend.asarray(host[::-1])
    assert device.uploaded_bytes == 2 * host.nbytes
    assert device.peak_bytes == device.live_bytes
    assert first.flags.c_contiguous
    np.testing.assert_array_equal(first.get(), host)
    np.testing.assert_array_equal(second.get(), host[::-1])


def test_an_upload_does_not_wait_for_queued_work(device):
    backend = CudaBackend(scratch_bytes=1 << 16, max_threads=2)
    with backend.activate():
        backend.asarray(np.zeros(10))
        backend.asarray(np.zeros(4 * 4096, np.uint8))
        assert device.synchronizations == 0


def test_the_pool_is_kept_after_a_small_job_and_released_after_a_large_one(device):
    device.memory_bytes = 1 << 20
    backend = CudaBackend()
    with backend.activate():
        backend.xp.zeros(1024, "uint8")
    assert (device.pooled_bytes, backend.get_free_memory()) == (1024, 1 << 20)
    with backend.activate():
        with backend.activate():
            backend.xp.zeros(1 << 19, "uint8")
        assert device.pooled_bytes == 1 << 19
    assert device.pooled_bytes == 0


def test_pool_is_released_after_memory_error(device):
    device.memory_bytes = 1 << 20
    backend = CudaBackend()

    def allocate_too_much():
        allocation = backend.xp.zeros(1024, "uint8")
        return allocation, backend.xp.zeros(1 << 20, "uint8")

    with pytest.raises(MemoryError), backend.activate():
        allocate_too_much()
    assert device.pooled_bytes == 0


def test_free_memory_respects_the_pools_limit(device, monkeypatch):
    backend = CudaBackend()
    monkeypatch.setattr(type(backend.xp.get_default_memory_pool()), "get_limit", lambda _: 4096)
    allocation = backend.xp.zeros(1024, "uint8")
    assert backend.get_free_memory() == 4096 - allocation.nbytes


def make_zero_points(backend, sizes, feature_count, dtype="float32"):
    zeros = backend.xp.zeros
    rows, centroids = (
        zeros((sum(sizes), feature_count), dtype),
        zeros((len(sizes), feature_count), dtype),
    )
    return SortedRows(rows, compute_offsets(sizes), centroids)


def sum_intra_cluster_distances(backend, points):
    work = QueryList(backend.xp.arange(len(points.rows)), points.offsets)
    return backend.reduce_to_clusters(points.rows, points, work, EUCLIDEAN)


@pytest.mark.parametrize("tensor_cores", [False, True])
def test_launch_and_synchronization_counts_are_independent_of_k(
    device, planned_launches, tensor_cores
):
    backend = CudaBackend(tensor_cores=tensor_cores)
    for k in (2, 20, 200):
        points = make_zero_points(backend, [2000 // k] * k, 16)
        anchors = points.centroids.astype("float64")
        planned_launches.clear()
        device.reset_counters()
        order, offsets = backend.group_codes(backend.xp.arange(2000) % k, k)
        backend.compute_label_sums(points.rows, order, offsets, anchors, None)
        backend.compute_centroid_distances(points.rows, order, offsets, anchors, anchors, EUCLIDEAN)
        sum_intra_cluster_distances(backend, points)
        backend.compute_cross_sums(points, points, EUCLIDEAN)
        assert len(planned_launches) <= 24
        assert device.synchronizations <= 5


@pytest.mark.parametrize("tensor_cores", [False, True])
@pytest.mark.parametrize("sizes", [[6000, 2000], [100] * 40, [2] * 200], ids=len)
def test_scratch_memory_is_bounded(device, planned_launches, tensor_cores, sizes):
    backend = CudaBackend(scratch_bytes=1 << 21, tensor_cores=tensor_cores)
    a, b = (make_zero_points(backend, sizes, 96) for _ in range(2))
    for call in (
        lambda: backend.compute_cross_sums(a, b, EUCLIDEAN),
        lambda: sum_intra_cluster_distances(backend, a),
    ):
        device.reset_counters()
        result = call()
        assert device.peak_bytes - device.live_bytes <= backend.scratch_bytes
        del result


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("size", "feature_count"), [(1_000_000, 2), (200_000, 128), (20_000, 4096)]
)
def test_estimated_t4_launch_time_is_under_one_second(dtype, size, feature_count):
    """The rate is half of NVIDIA's published peak, at two instructions for each feature."""
    processor_count, features_per_second = 40, {"float32": 8.1e12, "float64": 0.25e12}[dtype] / 8
    groups = cuda_plan.make_groups(2, queries=[size, 3], targets=[size, 10 * size])
    pair_steps = cuda_costs.estimate_max_pair_steps(feature_count, np.dtype(dtype), "euclidean")
    plan = cuda_plan.schedule_launches(groups, pair_steps, processor_count, max_items=10**9)
    item_seconds = cuda_plan.TILE_QUERIES * plan.split_targets * feature_count / features_per_second
    starts, counts, _ = np.transpose(plan.launches)
    assert max(counts.max(), processor_count) * item_seconds < 1
    assert np.median(counts) >= 4 * processor_count
    np.testing.assert_array_equal(
        np.append(starts, plan.item_offsets[-1]), np.append(0, counts.cumsum())
    )


@pytest.mark.parametrize("processor_steps", [1e5, 2e6])
def test_split_launches_are_throttled_and_correct(device, monkeypatch, processor_steps):
    for module in (cuda_launcher, cuda_plan, cuda_tiles):
        monkeypatch.setattr(module, "PROCESSOR_STEPS", processor_steps)
    backend = CudaBackend()
    points = make_sorted_rows(make_normal_rows(640, 3), [256, 384], weighted=True)
    sent = move_to_backend(backend, points)
    sum_intra_cluster_distances(backend, sent)
    assert device.synchronizations == device.launched.count("direct_reduce") - 1 > 5
    for reduction in ("sum", "min"):
        check_reduce_to_clusters(
            backend, points.rows, points, make_query_list(640, [300, 140]), reduction=reduction
        )
    check_cross_sums(backend, points, points)
    result = backend.compute_distances(sent.rows, sent.rows, EUCLIDEAN)
    assert_close(
        result, reference.compute_distances(points.rows, points.rows, EUCLIDEAN), 1e-6, "float32"
    )


@pytest.mark.parametrize(
    ("sizes", "kernel"), [([250, 0, 380], "direct_reduce"), ([3] * 70, "distances")]
)
def test_cross_sums_in_slices(device, sizes, kernel):
    a, b = (
        make_sorted_rows(make_normal_rows(sum(sizes), 5, seed=seed), sizes, True) for seed in (0, 1)
    )
    backend = CudaBackend(scratch_bytes=20_000)
    check_cross_sums(backend, a, b)
    check_cross_sums(backend, a, a)
    assert device.launched.count(kernel) > 10
