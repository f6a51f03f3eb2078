"""The handle through which a workflow sees its rows."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cached_property
from operator import attrgetter
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import to_host
from gpu_clustval._engine.device import Device
from gpu_clustval._execution.blocks import PerRow
from gpu_clustval._execution.preparation import PreparedInput, run_with_retries
from gpu_clustval._execution.progress import ProgressCallback
from gpu_clustval._inputs.containers.dispatch import convert_to_rows
from gpu_clustval._inputs.metrics import Metric
from gpu_clustval._inputs.validated import Inputs
from gpu_clustval._statistics.kmeans.rows import KMeansRows
from gpu_clustval._statistics.preprocessing import Preprocessing
from gpu_clustval._statistics.sampling import gather_values
from gpu_clustval._statistics.statistics import (
    Statistics,
    check_scorable,
    create_statistics,
    create_unlabeled_statistics,
    relabel_statistics,
)


def _forward_attribute(name: str) -> Any:
    """Return a read-only property for the attribute `name` of the `Clustering`."""
    return property(attrgetter(f"statistics.clustering.{name}"))


class Dataset:
    """Prepared rows under one labeling. Without labels, all rows form one cluster.

    Codes number the clusters from 0 to k - 1, and noise has code k. Statistics are computed on
    first use and cached. `prepared`, `statistics` and `kmeans_rows` are internal to the engine.
    """

    n_rows: int = _forward_attribute("n_rows")
    n_features: int = _forward_attribute("n_features")
    n_clusters: int = _forward_attribute("n_clusters")
    n_noise: int = _forward_attribute("n_noise")
    clusters: np.ndarray = _forward_attribute("clusters")  # the label of each code
    sizes: np.ndarray = _forward_attribute("sizes")
    totals: np.ndarray = _forward_attribute("totals")  # the clusters' total weights
    codes: PerRow = _forward_attribute("codes")
    weights: PerRow | None = _forward_attribute("weights")
    metric: Metric = _forward_attribute("metric")
    dtype: np.dtype = _forward_attribute("dtype")  # of the distance computations
    feature_names: tuple[str, ...] | None = _forward_attribute("rows.feature_names")
    is_sparse: bool = _forward_attribute("rows.sparse")
    is_one_dimensional: bool = _forward_attribute("rows.one_dimensional")

    def __init__(self, prepared: PreparedInput, statistics: Statistics | None = None) -> None:
        self.prepared, self.device = prepared, Device(prepared.context.backend)
        self.kmeans_rows: KMeansRows | None = None
        self._statistics = statistics
        self._unlabeled: Dataset | None = None

    @cached_property
    def statistics(self) -> Statistics:
        return self._statistics or create_unlabeled_statistics(self.prepared)

    @property
    def is_distributed(self) -> bool:
        return self.statistics.executor.is_distributed

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None

    @property
    def labels_by_code(self) -> np.ndarray:
        """`clusters`, followed by the noise label if there is one."""
        return self.statistics.clustering.get_labels_by_code()

    def get_codes(self, indices: np.ndarray) -> np.ndarray:
        """Return the codes of the rows at `indices`, on the host."""
        return gather_values(self.codes, indices)

    def get_weights(self, indices: np.ndarray) -> np.ndarray:
        """Return the weights of the rows at `indices` on the host, or ones without weights."""
        return gather_values(self.weights, indices) if self.is_weighted else np.ones(len(indices))

    def decode_labels(
        self, codes: PerRow | None = None, labels: np.ndarray | None = None
    ) -> PerRow:
        """Return `labels[codes]` as a NumPy or Dask array. Both default to this labeling's."""
        codes = to_host(self.codes if codes is None else codes)
        table = self.labels_by_code if labels is None else labels
        return self.statistics.executor.translate_codes(codes, table)

    def has_same_rows(self, other: "Dataset") -> bool:
        return self.prepared is other.prepared

    @property
    def unlabeled(self) -> "Dataset":
        """The same rows as one cluster. All labelings of the rows share it, and its cache."""
        return self._unlabeled or self

    def _derive(self, statistics: Statistics) -> "Dataset":
        labeled = Dataset(self.prepared, statistics)
        labeled._unlabeled = self.unlabeled
        return labeled

    def with_labels(
        self, labels: Any, name: str = "labels", noise: tuple[Hashable, ...] | None = None
    ) -> "Dataset":
        """Return the rows under `labels`. Errors call them `name`; `noise` overrides `noise=`."""
        return self._derive(create_statistics(self.prepared, labels, name, noise))

    def with_codes(self, codes: PerRow, clusters: np.ndarray) -> "Dataset":
        """Return the rows under `codes` that index `clusters`. Empty clusters are dropped."""
        return self._derive(relabel_statistics(self.statistics, codes, clusters))

    def without_cache(self) -> "Dataset":
        """Return the same labeling without its cached statistics, to keep many in memory."""
        executor = self.statistics.executor.with_codes(self.codes, self.n_clusters)
        return self._derive(Statistics(self.statistics.clustering, executor))

    def with_preprocessing(self, preprocessing: Preprocessing) -> "Dataset":
        """Return the transformed rows, unlabeled."""
        prepared = preprocessing.apply(self.prepared)
        return self.unlabeled if prepared is self.prepared else Dataset(prepared)

    def with_rows(self, X: Any, weights: PerRow | None = None) -> "Dataset":
        """Return other rows, unlabeled, on the same device and within the same memory budget."""
        self.unlabeled.kmeans_rows = None  # its working arrays are not reserved in the budget
        return Dataset(self.prepared.with_rows(convert_to_rows(X), weights))

    def select_rows(self, indices: np.ndarray, weights: np.ndarray | None = None) -> "Dataset":
        """Return the rows at increasing `indices`, unlabeled, by default with their own weights."""
        if weights is None and self.is_weighted:
            weights = gather_values(self.weights, indices)
        return self.with_rows(self.prepared.select_rows(indices), weights)

    def check_scorable(self) -> bool:
        """Raise for a degenerate labeling, or return False if the convention scores it as 0."""
        return check_scorable(self.statistics)

    def check_not_degenerate(self) -> None:
        self.statistics.clustering.check_not_degenerate()

    def check_unweighted(self, index_name: str) -> None:
        self.statistics.clustering.check_unweighted(index_name)

    def check_rows(self) -> None:
        """Raise for NaN or infinity, and for zero vectors under an angular metric."""
        self.statistics.check_rows()

    def create_rng(self, purpose: str) -> np.random.Generator:
        """Return the generator that `random_state=` and `purpose` determine."""
        return self.prepared.context.options.create_rng(purpose)

    def track_progress(self, name: str) -> AbstractContextManager[ProgressCallback]:
        return self.prepared.context.progress.track_stage(name)

    def require_memory(self, n_bytes: float, purpose: str, on_host: bool = False) -> None:
        """Raise `JobTooLargeError` unless `n_bytes` fit in the memory budget."""
        self.prepared.context.memory.require_bytes(n_bytes, purpose, on_host)

    def grant_memory(self, fraction: float, n_bytes: float) -> int:
        """Return `n_bytes`, or `fraction` of the unreserved budget if that is less."""
        return self.prepared.context.memory.grant_bytes(fraction, n_bytes)


def run_workflow[Result](
    work: Callable[[Dataset], Result], inputs: Inputs, cost: float | None
) -> Result:
    """Call `work` on the unlabeled rows. It is called again if the GPU fails, so it must be pure.

    `cost` is the number of distances computed per row, or `ALL_PAIRS`. It selects the backend.
    """
    return run_with_retries(lambda prepared: work(Dataset(prepared)), inputs, cost)
