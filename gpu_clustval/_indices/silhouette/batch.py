"""The batch silhouette: the mixing of batches within each cell type (Luecken et al., 2022)."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpu_clustval._backends.arrays import move_to_same_device, to_host
from gpu_clustval._errors import DegenerateClusteringError
from gpu_clustval._execution.arguments import check_inputs
from gpu_clustval._execution.preparation import ALL_PAIRS, PreparedInput, run_with_retries
from gpu_clustval._execution.progress import Progress
from gpu_clustval._indices.silhouette.api import compute_row_silhouettes, sum_by_cluster
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Options
from gpu_clustval._inputs.rows import ArrayRows
from gpu_clustval._statistics.statistics import Statistics, create_statistics

MAX_COPY_FRACTION = 0.25  # of the working memory, for a copy of one label's rows


def batch_silhouette_score(
    X: Any,
    labels: Any,
    batch: Any,
    *,
    rescale: bool = True,
    metric: MetricLike = None,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> float:
    """Compute how well the batches are mixed within each label, such as a cell type.

    The rows of each label are scored separately, with their batches as the clusters. A
    silhouette s near 0 then means that a row is as close to another batch as to its own. The score
    is the mean of `1 - |s|` within each label, and then over the labels. It ranges from 0 to 1, and
    higher is better. It equals scib-metrics' `silhouette_batch`.

    A label is skipped if it has only one batch, or only one row per batch.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    batch : array-like of shape (n_samples,)
        Each row's batch, or the name of a column. Batches have no noise label.
    rescale : bool, default True
        If False, return the mean of `|s|`, for which lower is better.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label, list of labels or None, optional
        The values of `labels` whose rows are excluded: by default, -1 and -2. None excludes
        nothing, as in scib-metrics.
    backend : {"auto", "cupy", "numpy"}, default "auto"
        "auto" keeps device input on its GPU, and moves host input to a GPU if that is faster.
    memory_limit : int or str, optional
        The working memory, in bytes or as "2GB". By default, most of the free memory.
    progress : bool, optional
        Whether to show a progress bar. By default, after one second in a terminal or notebook.
    n_jobs : int, optional
        The maximum number of CPU threads. By default, the BLAS thread count.
    **metric_kwargs
        Keyword arguments of the metric, such as `p=` for "minkowski".

    Returns
    -------
    float
        The score.

    Raises
    ------
    ValueError
        If every label is skipped, `X` contains NaN or infinity, or the labels or batches do not
        match its rows. `sample_weight` is not supported.

    See Also
    --------
    silhouette_score : The separation of the labels themselves.

    References
    ----------
    M. D. Luecken and others, "Benchmarking atlas-level data integration in single-cell genomics",
    Nature Methods 19, 2022.

    Examples
    --------
    >>> X, cell_type = [0, 1, 2, 3, 10, 11, 12, 13], ["T"] * 4 + ["B"] * 4
    >>> round(batch_silhouette_score(X, cell_type, [0, 1, 1, 0] * 2), 3)
    0.583
    >>> round(batch_silhouette_score(X, cell_type, [0, 0, 1, 1] * 2), 3)
    0.533
    """
    options = Options.from_arguments(locals())
    inputs = check_inputs(X, options, {"labels": labels, "batch": batch})
    if inputs.sample_weight is not None:
        raise ValueError("The batch silhouette has no weighted form: omit sample_weight.")
    mean_width = run_with_retries(_compute_mean_width, inputs, ALL_PAIRS)
    return 1 - mean_width if rescale else mean_width


def _compute_mean_width(prepared: PreparedInput) -> float:
    """Return the mean over the labels of their rows' mean absolute silhouette by batch."""
    by_label = create_statistics(prepared, prepared.inputs.per_row["labels"])
    _, batches = prepared.create_executor(prepared.inputs.per_row["batch"], "batch", ())
    label_codes = np.asarray(to_host(by_label.clustering.codes))
    batch_codes = np.asarray(to_host(batches.codes))
    order = label_codes.argsort(kind="stable")
    *groups, _noise = np.split(order, by_label.clustering.sizes.cumsum())
    groups = [rows for rows in groups if 1 < len(np.unique(batch_codes[rows])) < len(rows)]
    if not groups:
        raise DegenerateClusteringError(
            "Every label has only one batch, or only one row per batch, so there is no mixing to "
            "score. Check that `labels` contains the cell types, and `batch` the batches."
        )
    # Validate the rows here, so that an error names their index in X and not in a copy.
    by_label.check_rows()
    widths = []
    with prepared.context.progress.track_stage("batch silhouette") as progress_callback:
        for members in groups:
            stats = _build_batch_statistics(prepared, members, batch_codes)
            values = abs(to_host(compute_row_silhouettes(stats).values))
            widths.append(sum_by_cluster(stats, values).sum() / len(members))
            progress_callback(1 / len(groups))
    return float(np.mean(widths))


def _build_batch_statistics(
    prepared: PreparedInput, members: np.ndarray, batch_codes: np.ndarray
) -> Statistics:
    """Return the statistics of the rows at `members`, with their batches as the clusters."""
    rows, context = prepared.rows, replace(prepared.context, progress=Progress(False))
    n_bytes = len(members) * rows.shape[1] * rows.dtype.itemsize
    can_copy = rows.in_memory and prepared.inputs.metric.has_features
    if can_copy and context.memory.can_fit(MAX_COPY_FRACTION, n_bytes):
        # With a copy, the passes for one label skip the rows of all other labels.
        copy = rows.take(move_to_same_device(members, rows.read(0, 0)))
        context = replace(context, memory=context.memory.with_reserved(n_bytes))
        prepared = replace(prepared, rows=ArrayRows(copy), context=context)
        return create_statistics(prepared, batch_codes[members], "batch", ())
    codes = np.full(len(batch_codes), -1, np.int32)
    codes[members] = batch_codes[members]
    return create_statistics(replace(prepared, context=context), codes, "batch", (-1,))
