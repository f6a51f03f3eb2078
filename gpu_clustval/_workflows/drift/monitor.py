"""The public interface of drift monitoring."""

import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import FEW_DISTANCES, Dataset, PerRow, Preprocessing
from gpu_clustval._inputs.conventions import resolve_convention
from gpu_clustval._inputs.labels.factorization import get_shape
from gpu_clustval._inputs.options import (
    DEFAULT,
    Options,
    Seed,
    check_between,
    check_count,
    create_unknown_option_error,
    resolve_use_rep,
)
from gpu_clustval._inputs.pairing import take_ids
from gpu_clustval._inputs.per_row import check_label_shape
from gpu_clustval._inputs.rows import ArrayRows
from gpu_clustval._inputs.validated import Inputs
from gpu_clustval._rendering.table import make_object_column
from gpu_clustval._workflows.drift.alerts import THRESHOLD_NAMES, Thresholds
from gpu_clustval._workflows.drift.baseline import Baseline, fit_baseline
from gpu_clustval._workflows.drift.drift_detection import DriftDetector
from gpu_clustval._workflows.drift.results import DriftCheck, History
from gpu_clustval._workflows.drift.storage import records

if TYPE_CHECKING:
    from gpu_clustval._workflows.drift.storage.database import Snapshot
    from gpu_clustval._workflows.selection.result import Selection


class DriftMonitor:
    """Holds a baseline clustering, labels and scores later rows by it, and checks them for drift.

    It keeps statistics of the clusters and the features, and no rows. A signal alerts only if it
    reaches its threshold and is statistically significant.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str, default "euclidean"
        For Davies-Bouldin and for assigning rows. Movement is always a Euclidean distance.
    scale : {"standard", "minmax", "robust"}, optional
        Rescale each feature first: by its mean and standard deviation, its range, or its median and
        interquartile range.
    pca : int or float, optional
        The principal components to keep after scaling: a count, or a fraction of the variance.
    baseline_score : float, optional
        A Davies-Bouldin value to compare with, in place of the baseline's own.
    thresholds : Thresholds, optional
        The values at which the signals alert. By default, `Thresholds()`.
    noise : label, list of labels or None, default -1 and -2
        The labels of rows to exclude. None excludes nothing, as does `convention="sklearn"`.
    convention : {"default", "sklearn", "dataframe"}, optional
        Which library to follow in edge cases, such as noise or a single cluster.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    backend : {"auto", "cupy", "numpy"}, default "auto"
        "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.
    memory_limit : int or str, optional
        The working memory, in bytes or as "2GB". By default, most of the free memory.
    progress : bool, optional
        Whether to show a progress bar. By default, after one second in a terminal or notebook.
    n_jobs : int, optional
        The maximum number of CPU threads. By default, the BLAS thread count.
    **metric_kwargs : dict
        Only `p=`, for "minkowski", since the file must hold it.

    Attributes
    ----------
    history : list of DriftCheck
        Every check so far, the oldest first.
    thresholds : Thresholds
        The current thresholds. Assign another object to change them.
    baseline_score : float or None
        As given.
    notes : tuple of str
        Findings about the baseline, such as a feature that dominates the distances.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` holds NaN or infinity.

    See Also
    --------
    select_k : Finds a clustering for `from_selection`.
    plot_drift : Draws the history.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> labels = rng.integers(3, size=900)
    >>> draw_batch = lambda: rng.normal(size=(900, 4)) + 9 * labels[:, None]
    >>> monitor = DriftMonitor(draw_batch(), labels)
    >>> monitor.check(draw_batch()).status, monitor.check(draw_batch() + 2).status
    ('ok', 'critical')
    """

    def __init__(
        self,
        X: Any,
        labels: Any,
        *,
        metric: str | None = None,
        scale: str | None = None,
        pca: float | None = None,
        baseline_score: float | None = None,
        thresholds: Thresholds | None = None,
        noise: Any = DEFAULT,
        convention: str | None = None,
        use_rep: str | None = None,
        backend: str = "auto",
        memory_limit: int | str | None = None,
        progress: bool | None = None,
        n_jobs: int | None = None,
        **metric_kwargs: Any,
    ) -> None:
        self._configure(_collect_options(locals()), thresholds, baseline_score)
        self._fit(X, labels, lambda raw: engine.fit_preprocessing(raw, scale, pca))

    def _configure(
        self, options: Options, thresholds: Thresholds | None, baseline_score: float | None
    ) -> None:
        if not isinstance(thresholds, Thresholds | None):
            raise TypeError(f"thresholds={thresholds!r} must be a gpu_clustval.Thresholds.")
        if baseline_score is not None:
            baseline_score = check_between("baseline_score", baseline_score, 0)
        noise = resolve_convention(options.convention, options.noise).noise
        self._options = replace(options, noise=noise)
        self.thresholds, self.baseline_score = thresholds or Thresholds(), baseline_score
        self.history: list[DriftCheck] = []
        self._snapshots: dict[str, Snapshot] = {}  # by resolved path
        self._loaded_check_ids: frozenset[str] = frozenset()

    def _fit(self, X: Any, labels: Any, fit_transform: Callable[[Dataset], Preprocessing]) -> None:
        inputs = engine.check_inputs(X, self._options, {"labels": labels})

        def fit(raw: Dataset) -> Baseline:
            preprocessing = fit_transform(raw)
            data = raw.with_preprocessing(preprocessing).with_labels(inputs.per_row["labels"])
            return fit_baseline(raw, data, preprocessing)

        self._id, self._baseline = uuid.uuid4().hex, engine.run_workflow(fit, inputs, FEW_DISTANCES)
        self.notes = tuple(self._baseline.notes)
        # After `load`, these include any entries of later releases.
        self._entries = records.encode_baseline(self._baseline)

    @classmethod
    def from_selection(
        cls,
        selection: "Selection",
        X: Any,
        *,
        baseline_score: float | None = None,
        thresholds: Thresholds | None = None,
        use_rep: str | None = None,
        backend: str = "auto",
        memory_limit: int | str | None = None,
        progress: bool | None = None,
        n_jobs: int | None = None,
    ) -> "DriftMonitor":
        """Make a monitor of a selection's labels, with its metric, scaling and projection.

        Parameters
        ----------
        selection : Selection
            The result of `select_k`.
        X : array-like of shape (n_samples, n_features)
            The rows that `select_k` was given, in the same order.
        baseline_score : float, optional
            A Davies-Bouldin value to compare with, in place of the baseline's own.
        thresholds : Thresholds, optional
            The values at which the signals alert. By default, `Thresholds()`.
        use_rep : str, optional
            The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if
            it has at most 50 features, and otherwise "X_pca".
        backend : {"auto", "cupy", "numpy"}, default "auto"
            "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.
        memory_limit : int or str, optional
            The working memory, in bytes or as "2GB". By default, most of the free memory.
        progress : bool, optional
            Whether to show a progress bar. By default, after one second in a terminal or notebook.
        n_jobs : int, optional
            The maximum number of CPU threads. By default, the BLAS thread count.

        Returns
        -------
        DriftMonitor
            A monitor with an empty history.
        """
        fitted = {"metric": selection.metric, "metric_kwargs": selection.metric_kwargs}
        use_rep = resolve_use_rep(use_rep, selection._use_rep)
        options, monitor = _collect_options(locals() | fitted), cls.__new__(cls)
        monitor._configure(options, thresholds, baseline_score)
        monitor._fit(X, selection._get_indexed_labels(), lambda _: selection.preprocessing)
        return monitor

    def _check_batch(
        self, X: Any, use_rep: str | None, random_state: Seed = None, **per_row: Any
    ) -> Inputs:
        """Validate a later batch. `Preprocessing` validates named columns."""
        use_rep, fitted = (
            resolve_use_rep(use_rep, self._options.use_rep),
            self._baseline.preprocessing,
        )
        options = replace(self._options, use_rep=use_rep, random_state=random_state)
        per_row = {name: values for name, values in per_row.items() if values is not None}
        inputs = engine.check_inputs(X, options.with_default_seed(), per_row)
        is_named = fitted.feature_names and inputs.rows.feature_names
        if inputs.rows.shape[1] != fitted.n_features and not is_named:
            raise ValueError(
                f"X has {inputs.rows.shape[1]} features, and the baseline has {fitted.n_features}: "
                "check the batch, or make a new baseline."
            )
        return inputs

    def _map_rows(self, X: Any, use_rep: str | None, compute: Callable[[Dataset], PerRow]) -> Any:
        """Return the per-row result of `compute` on the preprocessed rows of `X`."""

        def work(raw: Dataset) -> PerRow:
            return compute(raw.with_preprocessing(self._baseline.preprocessing))

        inputs = self._check_batch(X, use_rep)
        return inputs.rows.export_result(engine.run_workflow(work, inputs, FEW_DISTANCES))

    def predict(
        self, X: Any, *, max_novelty: float | None = None, use_rep: str | None = None
    ) -> Any:
        """Give each row the label of the baseline's nearest centroid.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows in the baseline's units. Named columns may be in any order.
        max_novelty : float, optional
            Between 0 and 1. Rows with a higher novelty score get the first `noise=` label, by
            default -1. At 0.99, so do about 1% of the rows of known clusters.
        use_rep : str, optional
            The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if
            it has at most 50 features, and otherwise "X_pca".

        Returns
        -------
        ndarray of shape (n_samples,)
            The baseline's own labels. For Dask input, a lazy array.

        Raises
        ------
        ValueError
            If `X` has other columns, or the nearest centroid gives under 90% of the baseline's
            labels, as with non-convex clusters.
        """
        baseline, labels = self._baseline, self._baseline.labels
        if max_novelty is not None:
            max_novelty = check_between("max_novelty", max_novelty, 0, 1)
            if not (noise := self._options.noise):
                raise ValueError("max_novelty= needs a noise label: give the monitor noise=-1.")
            is_common_type = labels.dtype.kind in ("U" if isinstance(noise[0], str) else "iufU")
            labels = np.append(
                labels, noise[:1] if is_common_type else make_object_column(noise[:1])
            )

        def predict_labels(data: Dataset) -> PerRow:
            codes = baseline.predict_codes(data)
            if max_novelty is not None:
                is_novel = baseline.score_novelty(data) > max_novelty
                codes = codes + is_novel * (len(labels) - 1 - codes)  # NumPy, CuPy or Dask
            return data.decode_labels(codes, labels)

        return self._map_rows(X, use_rep, predict_labels)

    def novelty_scores(self, X: Any, *, use_rep: str | None = None) -> Any:
        """Score how unlike the baseline's clusters each row is, from 0 to 1.

        A score is the fraction of the baseline's clustered rows that are less novel, each held out
        of the fit. So about 5% of later rows from the same clusters score above 0.95. Novelty
        combines the Mahalanobis distance to the nearest centroid with the relative one.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows in the baseline's units. Named columns may be in any order.
        use_rep : str, optional
            The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if
            it has at most 50 features, and otherwise "X_pca".

        Returns
        -------
        ndarray of shape (n_samples,)
            The scores, on the host. For Dask input, a lazy array.

        Raises
        ------
        ValueError
            If `X` has other columns, or the monitor's file predates novelty scores.

        Examples
        --------
        >>> import numpy as np
        >>> labels = np.arange(900) % 3
        >>> X = np.random.default_rng(0).normal(size=(900, 2)) + 9 * labels[:, None]
        >>> DriftMonitor(X, labels).novelty_scores([[9, 9], [9, 0]]) > 0.99
        array([False,  True])
        """
        score = self._baseline.score_novelty
        return self._map_rows(X, use_rep, lambda data: engine.to_host(score(data)))

    def check(
        self,
        X: Any,
        labels: Any = None,
        *,
        ids: Any = None,
        sample_size: int | None = None,
        random_state: Seed = None,
        use_rep: str | None = None,
    ) -> DriftCheck:
        """Compare a batch with the baseline, and append the result to `history`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows in the baseline's units. Named columns may be in any order.
        labels : array-like of shape (n_samples,), optional
            The batch's own labels, which may come from a refit. By default, each row is assigned
            to the baseline's nearest centroid.
        ids : array-like of shape (n_samples,) or str, optional
            Row identifiers, or the name of their column in `X`, for the result's `example_ids`.
        sample_size : int, optional
            Check only a random sample of this many rows.
        random_state : int, Generator or RandomState, default 0
            Seeds the samples.
        use_rep : str, optional
            The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if
            it has at most 50 features, and otherwise "X_pca".

        Returns
        -------
        DriftCheck
            The status, its reasons, and the largest changes.

        Raises
        ------
        ValueError
            If `X` has other columns than the baseline, or holds NaN or infinity.
        """
        inputs = self._check_batch(X, use_rep, random_state, labels=labels, ids=ids)
        labels, ids, rows = inputs.per_row.get("labels"), inputs.per_row.get("ids"), inputs.rows
        if ids is not None:
            check_label_shape(rows, get_shape(ids) or (0,), "ids")
        size = rows.shape[0] if sample_size is None else check_count("sample_size", sample_size)

        def detect_drift(raw: Dataset) -> DriftCheck:
            subset, indices = raw, None
            if size < raw.n_rows:
                sample = engine.draw_sample(raw, raw.create_rng("sample_size"), size=size)
                subset = raw.with_rows(ArrayRows(sample.raw_rows, raw.feature_names))
                indices = sample.indices
            data = subset.with_preprocessing(self._baseline.preprocessing)
            if labels is not None and indices is not None:
                labeled = raw.with_labels(labels)
                data = data.with_codes(labeled.get_codes(indices), labeled.clusters)
            elif labels is not None:
                data = data.with_labels(labels)
            settings = labels is not None, self.thresholds, self.baseline_score
            return DriftDetector(self._baseline, subset, data, *settings, indices).run_check()

        result = engine.run_workflow(detect_drift, inputs, FEW_DISTANCES)
        if ids is not None and result.far_examples:
            result = replace(
                result, example_ids=tuple(take_ids(ids, np.array(result.far_examples)))
            )
        self.history.append(result)
        return result

    def to_html(
        self, path: str | os.PathLike[str] | None = None, *, title: str | None = None
    ) -> str:
        """Return the history as one page: the latest check, each signal over time, and all checks.

        Parameters
        ----------
        path : str or path-like, optional
            A file to write it to as well. A failed or interrupted write leaves the old file.
        title : str, optional
            The page's heading, such as the name of the data and the model.

        Returns
        -------
        str
            The page's HTML, which needs no other file and no network.
        """
        return History(self.history, self.thresholds).to_html(path, title=title)

    def _repr_html_(self) -> str:
        return History(self.history, self.thresholds)._repr_html_()

    def save(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, store_ids: bool = False
    ) -> None:
        """Write the baseline and the history. An interrupted write loses neither.

        Parameters
        ----------
        path : str or path
            If it holds this baseline already, only the changes since this monitor last loaded or
            saved it are applied: changed settings, new checks, and checks removed from `history`.
        overwrite : bool, default False
            Whether to replace any other file, and its history.
        store_ids : bool, default False
            Whether to write the `example_ids` of new checks.

        Raises
        ------
        FileExistsError
            If the path holds another file, and `overwrite` is false.
        ValueError
            If a threshold conflicts with one that was saved to the file in the meantime.
        """
        from gpu_clustval._workflows.drift.storage import database  # sqlite3 is slow to import

        baseline, key = self._baseline, os.path.realpath(path)
        settings = records.encode_settings(self._options, baseline)
        settings |= asdict(self.thresholds) | {"baseline_score": self.baseline_score}
        if baseline.distances is None:  # a baseline from format 1 has no use for these
            settings = {k: v for k, v in settings.items() if not k.startswith(("far_", "feature_"))}
        checks = [
            records.encode_check(check, store_ids or check.id in self._loaded_check_ids)
            for check in self.history
        ]
        profiles = {"labelled": baseline.labeled, "assigned": baseline.assigned}
        contents = database.Contents(self._id, settings, profiles, checks, self._entries)
        database.write_monitor(Path(path), contents, overwrite, self._snapshots.get(key))
        self._snapshots[key] = database.Snapshot.from_contents(contents)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        metric: str | None = None,
        scale: str | None = None,
        pca: float | None = None,
        baseline_score: float | None = None,
        thresholds: Thresholds | None = None,
        noise: Any = DEFAULT,
        convention: str | None = None,
        backend: str = "auto",
        memory_limit: int | str | None = None,
        progress: bool | None = None,
        n_jobs: int | None = None,
        **metric_kwargs: Any,
    ) -> "DriftMonitor":
        """Read a saved monitor of any format. An omitted keyword keeps its saved value.

        Parameters
        ----------
        path : str or path
            A file that `save` wrote.
        metric, scale, pca : str or number, optional
            Each must equal the baseline's, if it is given.
        baseline_score : float, optional
            A Davies-Bouldin value to compare with.
        thresholds : Thresholds, optional
            These replace all of the saved thresholds.
        noise : label, list of labels or None, optional
            The labels of rows to exclude.
        convention : str, optional
            It must equal the baseline's, if it is given.
        backend : {"auto", "cupy", "numpy"}, default "auto"
            "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.
        memory_limit : int or str, optional
            The working memory, in bytes or as "2GB". By default, most of the free memory.
        progress : bool, optional
            Whether to show a progress bar. By default, after one second in a terminal or notebook.
        n_jobs : int, optional
            The maximum number of CPU threads. By default, the BLAS thread count.
        **metric_kwargs : dict
            Only `p=`, which must equal the baseline's.

        Returns
        -------
        DriftMonitor
            The monitor, with its history.

        Raises
        ------
        ValueError
            If the file is damaged or of a later format, or a keyword contradicts the baseline.
        """
        options = _collect_options(locals())
        from gpu_clustval._workflows.drift.storage import database

        contents, monitor = database.read_monitor(Path(path)), cls.__new__(cls)
        saved, snapshot = contents.settings, database.Snapshot.from_contents(contents)
        monitor._configure(
            records.decode_options(Path(path), saved, options, scale, pca),
            thresholds or Thresholds(**{k: saved[k] for k in THRESHOLD_NAMES if k in saved}),
            saved["baseline_score"] if baseline_score is None else baseline_score,
        )
        monitor._id, monitor._entries = contents.id, dict(contents.entries)
        monitor._baseline = records.decode_baseline(saved, contents.profiles, contents.entries)
        monitor.notes = tuple(monitor._baseline.notes)
        monitor.history = list(map(records.decode_check, contents.checks))
        monitor._snapshots[os.path.realpath(path)] = snapshot
        monitor._loaded_check_ids = snapshot.check_ids
        return monitor


def _collect_options(arguments: Mapping[str, Any]) -> Options:
    """Return the options among a public method's `locals()`, if a file can hold them."""
    if not isinstance(arguments["metric"], str | None):
        raise TypeError(
            "A monitor is saved with its metric's name, so metric= cannot be a function."
        )
    for name in arguments["metric_kwargs"].keys() - {"p"}:
        if name in THRESHOLD_NAMES:
            raise TypeError(f"Unknown option {name!r}: pass thresholds=Thresholds({name}=...).")
        raise create_unknown_option_error(
            name, {*arguments, "p"} - {"self", "cls", "metric_kwargs"}
        )
    return Options.from_arguments(arguments)
