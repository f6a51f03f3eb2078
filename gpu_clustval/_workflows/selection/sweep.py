"""Fitting one clusterer to the same rows with many parameter settings."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Dataset, Preprocessing
from gpu_clustval._inputs.containers.anndata_matrices import is_anndata
from gpu_clustval._inputs.options import Options
from gpu_clustval._inputs.row_ids import check_same_order, get_row_index
from gpu_clustval._inputs.validated import Inputs
from gpu_clustval._workflows.selection.estimators import (
    copy_if_writeable,
    fit_labels,
    fit_transformers,
    get_last_step_prefix,
    get_parameters,
    get_steps,
    has_precomputed_input,
    is_estimator,
)

type Params = Mapping[str, Any]

MAX_SWEEP_LENGTH = 10_000


@dataclass(frozen=True)
class BuiltInKMeans:
    """The engine's k-means as a clusterer. Its one swept parameter is `n_clusters`."""

    n_init: int = 3
    max_iter: int = 300


class Fit(NamedTuple):
    data: Dataset  # the scored rows, with the fitted labels
    seconds: float = 0.0
    estimator: Any = None  # the fitted clusterer or the pipeline's last step; None for a function


class FeatureSpace(NamedTuple):
    """The input of a clusterer, or of a pipeline's last step."""

    transformers: Sequence[Any]  # the fitted steps before it
    rows: Any
    scored_data: Dataset


@dataclass(frozen=True, eq=False)
class Sweep:
    """Unlabeled rows, and a clusterer: the built-in k-means, an estimator or a function."""

    data: Dataset
    clusterer: Any
    on_device: bool  # whether the clusterer takes device arrays
    # What the clusterer gets in place of the rows of `data`: `cluster_on`, or an AnnData.
    clusterer_input: Any = None
    name: str = "sweep"  # separates the random streams of resamples

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.clusterer, BuiltInKMeans)

    @property
    def is_seedable(self) -> bool:
        if is_estimator(self.clusterer):
            return bool(get_parameters(get_steps(self.clusterer)[-1], "random_state"))
        return self.is_built_in

    @cached_property
    def _rows(self) -> Any:
        if self.clusterer_input is not None:
            return self.clusterer_input
        return engine.read_all_rows(self.data, self.on_device)

    @cached_property
    def _weights(self) -> Any:
        weights = self.data.weights
        return None if weights is None else engine.move_to_same_device(weights, self._rows)

    @cached_property
    def feature_space(self) -> FeatureSpace:
        """The feature space of every fit that sets only the last step's parameters."""
        is_pipeline = len(get_steps(self.clusterer)) > 1
        return self._fit_feature_space(self._configure({}) if is_pipeline else self.clusterer)

    @property
    def scored(self) -> "Sweep":
        """The sweep over the scored rows: for a pipeline, its last step and that step's input."""
        # Caching `self` would be a reference cycle, which keeps files open and GPU memory in use.
        return self._last_step_sweep or self

    @cached_property
    def _last_step_sweep(self) -> "Sweep | None":
        *transformers, last_step = get_steps(self.clusterer)
        if not transformers or self.feature_space.scored_data is self.data:
            return None
        return replace(self, data=self.feature_space.scored_data, clusterer=last_step)

    def fit(self, params: Params, restart: int = 0) -> Fit:
        """Cluster the rows. Each `restart` above 0 has another seed, even if the caller set one."""
        start, data, estimator = time.perf_counter(), self.data, None
        if self.is_built_in:
            k, rng = params["n_clusters"], self._create_rng(restart)
            data = engine.fit_kmeans(data, k, rng, self.clusterer.n_init, self.clusterer.max_iter)
            return Fit(data, time.perf_counter() - start)
        if is_estimator(self.clusterer):
            configured = self._configure(params, restart)
            if all(name.startswith(get_last_step_prefix(configured)) for name in params):
                space = self.feature_space
            else:
                space = self._fit_feature_space(configured)
            data, estimator = space.scored_data, get_steps(configured)[-1]
            labels = fit_labels(estimator, space.rows, self._weights)
        elif is_anndata(self._rows):
            labels = self.clusterer(self._rows, **params)
            if (index := get_row_index(labels)) is not None:
                check_same_order(self._rows.obs_names, index, "adata.obs", "labels")
        else:
            labels = self.clusterer(copy_if_writeable(self._rows), **params)
        seconds = time.perf_counter() - start
        if labels is None:
            raise TypeError("The clusterer returned None. It must return one label per row.")
        return Fit(data.with_labels(labels, "the clusterer's result"), seconds, estimator)

    def _create_rng(self, restart: int) -> np.random.Generator:
        return self.data.create_rng(f"{self.name}, restart {restart}")

    def _fit_feature_space(self, estimator: Any) -> FeatureSpace:
        *transformers, last_step = get_steps(estimator)
        if not transformers:
            return FeatureSpace((), self._rows, self.data)
        rows = fit_transformers(transformers, self._rows, self._weights)
        if has_precomputed_input(last_step) or self.clusterer_input is not None:
            return FeatureSpace(transformers, rows, self.data)
        if self.data.metric.is_geographic and (n_features := np.shape(rows)[1]) != 2:
            raise ValueError(
                f"metric='haversine' needs latitude and longitude, and the pipeline's last step "
                f"gets {n_features} features. Use another metric, or wrap the pipeline in a "
                "function."
            )
        return FeatureSpace(transformers, rows, self.data.with_rows(rows, self.data.weights))

    def _configure(self, params: Params, restart: int = 0) -> Any:
        """Return a seeded copy of the estimator with `params` set."""
        estimator, rng = copy.deepcopy(self.clusterer), self._create_rng(restart)
        if params:  # a value may be an estimator, which fitting would modify
            estimator.set_params(**copy.deepcopy(dict(params)))
        for name, seed in get_parameters(estimator, "random_state").items():
            if restart or seed is None:
                estimator.set_params(**{name: int(rng.integers(1 << 31))})
        if not self.data.metric.has_features and self.clusterer_input is None:
            if names := list(get_parameters(estimator, "metric")):
                estimator.set_params(**{names[-1]: "precomputed"})
            elif not _has_setting(estimator, "affinity", "precomputed_nearest_neighbors"):
                raise ValueError(
                    f"{type(estimator).__name__} has no metric to set to 'precomputed'. Pass the "
                    "vectors as X, or a function that clusters the distances."
                )
        return estimator

    def select_rows(self, indices: np.ndarray, name: str) -> "Sweep":
        """Return the sweep over the rows at increasing `indices`, with the random stream `name`."""
        rows = self.clusterer_input
        if is_anndata(rows):
            rows = rows[indices].copy()
        elif rows is not None:
            positions = engine.move_to_same_device(indices, rows)
            is_square = has_precomputed_input(get_steps(self.clusterer)[0])
            rows = rows[positions][:, positions] if is_square else rows[positions]
        return replace(self, data=self.data.select_rows(indices), clusterer_input=rows, name=name)


def collect_candidates[T](candidates: Iterable[T], description: str) -> list[T]:
    """Return a sweep's candidates, reading at most one past `MAX_SWEEP_LENGTH`."""
    collected = list(islice(candidates, MAX_SWEEP_LENGTH + 1))
    if len(collected) > MAX_SWEEP_LENGTH:
        raise ValueError(
            f"{description} exceeds the limit of {MAX_SWEEP_LENGTH:,} for one sweep. Search a "
            "coarser grid first, and then refine it around the best result."
        )
    return collected


def run_sweep[Result](
    work: Callable[[Sweep, Preprocessing, Dataset], Result],
    X: Any,
    inputs: Inputs,
    clusterer: Any,
    scale: str | None,
    pca: float | None,
) -> Result:
    """Call `work` with the sweep, its fitted preprocessing, and the rows before preprocessing."""
    if inputs.is_distributed:
        raise ValueError(
            "Fitting cannot be distributed: pass a sample, such as X[::100].compute()."
        )
    if isinstance(clusterer, BuiltInKMeans) and not inputs.metric.has_features:
        raise ValueError(
            "The built-in k-means needs features, and metric='precomputed' gives distances. Pass "
            "the vectors as X, or a clusterer that takes distances."
        )
    inputs.rows.export_result(None)  # rejects rows of uncertain order before any fit
    on_device = inputs.rows.on_device or type(clusterer).__module__.startswith("cuml")
    is_function = callable(clusterer) and not is_estimator(clusterer)
    adata = X if is_function and scale is None and pca is None and is_anndata(X) else None

    def run_on(original: Dataset) -> Result:
        preprocessing = engine.fit_preprocessing(original, scale, pca)
        sweep = Sweep(original.with_preprocessing(preprocessing), clusterer, on_device, adata)
        return work(sweep, preprocessing, original)

    return engine.run_workflow(run_on, inputs, engine.ALL_PAIRS)


def check_clusterer(clusterer: Any) -> Any:
    """Return an estimator instance or a function."""
    if isinstance(clusterer, type):
        clusterer = clusterer()
    if not (is_estimator(clusterer) or callable(clusterer)):
        raise TypeError(
            f"clusterer={clusterer!r} must be an estimator with fit, or a function that returns "
            "one label per row."
        )
    return clusterer


def infer_metric(options: Options, clusterer: Any) -> Options:
    """Return `options` with metric="precomputed" if it is unset and `clusterer` has that metric."""
    if options.metric is None and _has_setting(clusterer, "metric", "precomputed"):
        return replace(options, metric="precomputed")
    return options


def _has_setting(estimator: Any, name: str, value: str) -> bool:
    return value in get_parameters(estimator, name).values()
