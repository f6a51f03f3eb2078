"""`evaluate`: the scores, the test of structure and the advice for one clustering."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpu_clustval import _engine as engine
from gpu_clustval._engine import Dataset, RowSilhouettes
from gpu_clustval._indices import davies_bouldin
from gpu_clustval._indices.agreement.contingency import build_contingency
from gpu_clustval._indices.base import Index
from gpu_clustval._indices.registry import INDICES, find_indices, get_max_cost
from gpu_clustval._inputs.labels.factorization import get_shape
from gpu_clustval._inputs.options import (
    DEFAULT,
    MetricLike,
    Options,
    Seed,
    check_between,
    check_count,
)
from gpu_clustval._inputs.pairing import find_default_ids
from gpu_clustval._inputs.per_row import check_label_shape
from gpu_clustval._rendering.table import Table
from gpu_clustval._workflows.advice import findings
from gpu_clustval._workflows.advice.samples import (
    MIN_CLUSTER_ROWS,
    ClusterSampler,
    draw_overall_sample,
)
from gpu_clustval._workflows.advice.structure import assess_structure
from gpu_clustval._workflows.evaluate.advice import compute_advice
from gpu_clustval._workflows.evaluate.figures import ClusterMap, SilhouetteSample, Similarity
from gpu_clustval._workflows.evaluate.result import Report

_MAX_NOISE_FRACTION = 0.2  # for a report without a note


def evaluate(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    indices: str | Iterable[str] | None = None,
    truth: Any = None,
    ids: Any = None,
    n_suspects: int = 20,
    n_exemplars: int = 3,
    tolerance: float | None = None,
    random_state: Seed = None,
    scale: str | None = None,
    pca: float | None = None,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str | None = None,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> Report:
    """Score a clustering, say whether it is real, and say what to merge, split or reassign.

    The scores use every row. Structure, merges and splits are tested on samples. Without
    `random_state` their seed is fixed, so the same call always gives the same advice.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    indices : str or list of str, optional
        Names from `INDICES`. By default the silhouette, Davies-Bouldin and Calinski-Harabasz.
        Merges, splits and suspects need the silhouette.
    truth : array-like of shape (n_samples,), optional
        True classes. The report then says which class each cluster holds, and has ARI and NMI
        unless `indices` names an agreement index.
    ids : array-like of shape (n_samples,), optional
        Names for the rows. By default the index of `X` or of the labels, or else the row indices.
    n_suspects : int, default 20
        The maximum number of rows to list as likely label errors.
    n_exemplars : int, default 3
        The maximum number of rows to show for each cluster and each side of a split, up to 100.
    tolerance : float, optional
        Estimate every row's silhouette in linear time, within this rms error. The report is
        still complete, and the suspects' silhouettes are exact.
    random_state : int, Generator or RandomState, optional
        Seeds the random sampling. Pass an int for reproducible results.
    scale : {"standard", "minmax", "robust"}, optional
        Rescale each feature first: by its mean and standard deviation, its range, or its median and
        interquartile range.
    pca : int or float, optional
        The principal components to keep after scaling: a count, or a fraction of the variance.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label, list of labels or None, default -1 and -2
        The labels of rows to exclude. None excludes nothing, as does `convention="sklearn"`.
    sample_weight : array-like of shape (n_samples,), optional
        Row weights, or a column name. An integer weight equals that many copies of its row.
    convention : {"default", "sklearn", "dataframe"}, optional
        Which library to follow in edge cases, such as noise or a single cluster.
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
    Report
        The verdict, the scores, and tables of clusters and rows. Print it.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` holds NaN or infinity, or a per-row argument does not match its rows.

    See Also
    --------
    compare : Ranks several clusterings of the same rows.
    silhouette : Every row's value, without the advice.

    References
    ----------
    J. F. Magland and A. H. Barnett, "Unimodal clustering using isotonic regression: ISO-SPLIT",
    arXiv:1508.04841, 2015, for merging and splitting by the density along a line.

    C. T. Zahn, "Graph-theoretical methods for detecting and describing Gestalt clusters", IEEE
    Transactions on Computers 20, 1971, for the isolation of a group of centroids.

    Examples
    --------
    >>> report = evaluate([0, 1, 2, 9, 10, 11, 12], list("aaaabbb"))
    >>> [(row["id"], row["fits_better"]) for row in report.suspects]
    [(3, 'b')]
    """
    options = Options.from_arguments(locals()).with_default_seed()
    selected = find_indices(indices, truth is not None, options.has_features)
    check_count("n_suspects", n_suspects, 0)
    if check_count("n_exemplars", n_exemplars) > MIN_CLUSTER_ROWS:
        raise ValueError(f"n_exemplars={n_exemplars} must be at most {MIN_CLUSTER_ROWS}.")
    tolerance = None if tolerance is None else check_between("tolerance", tolerance, 0)
    ids = find_default_ids(X, labels, truth) if ids is None else ids
    per_row = {"labels": labels, "truth": truth, "ids": ids}
    inputs = engine.check_inputs(X, options, per_row)
    labels, truth, ids = (inputs.per_row[name] for name in per_row)

    def build_report(raw_data: Dataset) -> Report:
        preprocessing = engine.fit_preprocessing(raw_data, scale, pca)
        transformed = raw_data.with_preprocessing(preprocessing)
        data = transformed.with_labels(labels)
        if ids is not None:
            check_label_shape(inputs.rows, get_shape(ids) or (0,), "ids")
        agreement, classes, features = {}, Table({}), Table({})
        if truth is not None:
            table = build_contingency(truth, labels, (), data.device.name)
            agreement = {index.name: index.score(table) for index in selected if index.needs_truth}
            classes = findings.find_majority_classes(table)
        scores, clusters, silhouettes, ratios = _compute_scores(
            data, selected, agreement, tolerance
        )
        names = inputs.rows.feature_names
        if names and data.n_clusters > 1 and data.metric.has_features:
            unscaled = data if transformed is raw_data else raw_data.with_labels(labels)
            features = findings.find_distinctive_features(unscaled, names)

        sample = draw_overall_sample(data)
        structure, cluster_map = (
            assess_structure(data, sample),
            ClusterMap.from_sample(data, sample),
        )
        sampler = ClusterSampler(data, keeps_duplicates=sample is not None and sample.is_coarse)
        del sample  # before the advice draws its own
        advice = compute_advice(sampler, structure, silhouettes, ids, n_suspects, n_exemplars)
        codes = advice.split_codes
        return Report(
            verdict=" ".join([structure.evidence, *advice.sentences]),
            has_structure=structure.has_structure,
            scores=scores,
            clusters=clusters,
            **advice.tables,
            features=features,
            classes=classes,
            notes=(
                *_iter_score_notes(data, clusters),
                *findings.describe_unweighted_agreement(data, truth),
                *engine.describe_dominance(data, preprocessing),
                *advice.notes,
            ),
            silhouette=silhouettes.result if silhouettes else None,
            n_rows=data.n_rows,
            n_noise=data.n_noise,
            metric=inputs.metric.name,
            backend=data.device.name,
            _split_codes=None if codes is None else inputs.rows.export_result(codes),
            _refined_labels=advice.refined_labels,
            _silhouettes=SilhouetteSample.draw(data, silhouettes),
            _map=cluster_map,
            _similarity=Similarity.from_result(data, ratios),
        )

    return engine.run_workflow(build_report, inputs, get_max_cost(selected))


class _Scores(NamedTuple):
    scores: dict[str, float]
    clusters: Table
    silhouettes: RowSilhouettes | None
    ratios: davies_bouldin.DaviesBouldinResult | None


def _compute_scores(
    data: Dataset, indices: Sequence[Index], agreement: dict[str, float], tolerance: float | None
) -> _Scores:
    scores, silhouettes, ratios = dict(agreement), None, None
    columns: dict[str, Any] = {"cluster": data.clusters, "size": data.sizes}
    if davies_bouldin.INDEX in indices:
        ratios = engine.compute_index(data, davies_bouldin.compute_result)
        scores["davies_bouldin"], columns["scatter"] = ratios.score, ratios.scatter
    # The linear-time indices go first, so that their errors do not wait for the silhouette.
    for index in indices:
        if index.name not in (*scores, "silhouette"):
            scores[index.name] = engine.compute_index(data, index.score)
    if INDICES["silhouette"] in indices:
        silhouettes = engine.compute_silhouette(data, tolerance)
        scores["silhouette"] = silhouettes.result.score
        columns["silhouette"] = silhouettes.result.cluster_scores
        columns["negative_share"] = (
            engine.sum_by_cluster(data, silhouettes.values < 0) / data.totals
        )
    if ratios is not None:
        columns |= {"worst_neighbor": ratios.worst_neighbor, "worst_ratio": ratios.worst_ratio}
    scores = {index.name: scores[index.name] for index in indices}
    return _Scores(scores, Table(columns), silhouettes, ratios)


def _iter_score_notes(data: Dataset, clusters: Table) -> Iterator[str]:
    if (fraction := data.n_noise / data.n_rows) > _MAX_NOISE_FRACTION:
        yield (
            f"The scores exclude the {fraction:.0%} of rows that are noise, which inflates them. "
            "Use compare to rank this clustering against another."
        )
    if "worst_ratio" in clusters and (count := np.count_nonzero(clusters["worst_ratio"] > 1e300)):
        yield (
            f"{count} clusters share their centroid with another. If they are rings or shells, "
            "score them by DBCV."
        )
