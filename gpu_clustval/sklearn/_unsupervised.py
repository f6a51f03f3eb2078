"""The indices of one clustering, under scikit-learn's convention."""

from collections.abc import Callable
from typing import Any, Literal

import gpu_clustval
from gpu_clustval._execution.blocks import PerRow
from gpu_clustval._inputs.options import DEFAULT, MetricLike, Seed


def _forward_call[Result](
    function: Callable[..., Result], /, metric_kwargs: dict[str, Any], **arguments: Any
) -> Result:
    return function(**arguments, **metric_kwargs)


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = "euclidean",
    sample_size: int | None = None,
    random_state: Seed = None,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str = "sklearn",
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> float:
    """Compute the mean silhouette, as scikit-learn does.

    A row's value is `(b - a) / max(a, b)`, where a is its mean distance to the rest of its cluster,
    and b its minimum mean distance to another. The mean ranges from -1 to 1, and higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    sample_size : int, optional
        Sample this many rows, the same as scikit-learn does, and score them against the sample.
    random_state : int, Generator or RandomState, optional
        Seeds the random sampling. Pass an int for reproducible results.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label or list of labels, default none
        The labels of rows to exclude. Under this convention, -1 is an ordinary cluster.
    sample_weight : array-like of shape (n_samples,), optional
        Row weights, or a column name. An integer weight equals that many copies of its row.
    convention : {"sklearn", "default", "dataframe"}, default "sklearn"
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
    float
        The mean over all rows.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    gpu_clustval.silhouette : With each row's value and nearest other cluster.
    gpu_clustval.estimate_silhouette : An unbiased estimate with a confidence interval.

    References
    ----------
    P. J. Rousseeuw, "Silhouettes: a graphical aid to the interpretation and validation of cluster
    analysis", Journal of Computational and Applied Mathematics 20, 1987.

    Examples
    --------
    >>> X, labels = [[0], [2], [10], [12]], [-1, -1, 1, 1]
    >>> round(silhouette_score(X, labels), 3)
    0.798
    """
    return _forward_call(gpu_clustval.silhouette_score, **locals())


def silhouette_samples(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = "euclidean",
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str = "sklearn",
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> PerRow:
    """Compute each row's silhouette, as scikit-learn does.

    A row's value is `(b - a) / max(a, b)`, where a is its mean distance to the rest of its cluster,
    and b its minimum mean distance to another. It ranges from -1 to 1, and higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label or list of labels, default none
        The labels of rows to exclude. Under this convention, -1 is an ordinary cluster.
    sample_weight : array-like of shape (n_samples,), optional
        Row weights, or a column name. An integer weight equals that many copies of its row.
    convention : {"sklearn", "default", "dataframe"}, default "sklearn"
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
    ndarray of shape (n_samples,)
        The values, in float64. A singleton has 0. For Dask input the array is lazy.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    silhouette_score : Their mean.

    References
    ----------
    P. J. Rousseeuw, "Silhouettes: a graphical aid to the interpretation and validation of cluster
    analysis", Journal of Computational and Applied Mathematics 20, 1987.

    Examples
    --------
    >>> X, labels = [[0], [2], [10], [12]], [-1, -1, 1, 1]
    >>> silhouette_samples(X, labels).round(3).tolist()
    [0.818, 0.778, 0.778, 0.818]
    """
    return _forward_call(gpu_clustval.silhouette_samples, **locals())


def davies_bouldin_score(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    q: float = 1,
    average: Literal["uniform", "size"] = "uniform",
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str = "sklearn",
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> float:
    """Compute the Davies-Bouldin index, as scikit-learn does.

    Two clusters' similarity is the sum of their scatters divided by the distance between their
    centroids. The index is the mean of each cluster's maximum similarity. It is 0 or more, and
    lower is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : str or callable, default "euclidean"
        "cosine", "manhattan", any other SciPy distance, or a symmetric function of two rows.
    q : float, default 1
        The scatter's exponent: 1 is the mean distance, and 2 the root mean square.
    average : {"uniform", "size"}, default "uniform"
        Whether the mean weights the clusters equally, or by their sizes.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label or list of labels, default none
        The labels of rows to exclude. Under this convention, -1 is an ordinary cluster.
    sample_weight : array-like of shape (n_samples,), optional
        Row weights, or a column name. An integer weight equals that many copies of its row.
    convention : {"sklearn", "default", "dataframe"}, default "sklearn"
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
    float
        The index. A pair of clusters whose centroids coincide is ignored.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    gpu_clustval.davies_bouldin : With each cluster's scatter and worst neighbor.

    References
    ----------
    D. L. Davies and D. W. Bouldin, "A cluster separation measure", IEEE Transactions on Pattern
    Analysis and Machine Intelligence 1(2), 1979.

    Examples
    --------
    >>> X, labels = [[0], [2], [10], [12]], [-1, -1, 1, 1]
    >>> davies_bouldin_score(X, labels)
    0.2
    """
    return _forward_call(gpu_clustval.davies_bouldin_score, **locals())


def calinski_harabasz_score(
    X: Any,
    labels: Any,
    *,
    metric: MetricLike = None,
    use_rep: str | None = None,
    noise: Any = DEFAULT,
    sample_weight: Any = None,
    convention: str = "sklearn",
    backend: str = "auto",
    memory_limit: int | str | None = None,
    progress: bool | None = None,
    n_jobs: int | None = None,
    **metric_kwargs: Any,
) -> float:
    """Compute the Calinski-Harabasz index, as scikit-learn does.

    It is the ratio of the between-cluster and the within-cluster sums of squares, each divided by
    its degrees of freedom: `(B / (k - 1)) / (W / (n - k))`. It is 0 or more, and higher is better.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features) or (n_samples,)
        The data: an array, tensor, table, sparse matrix, AnnData, Dask collection or file path.
    labels : array-like of shape (n_samples,)
        Each row's cluster, as numbers or strings, or the name of a column of `X` or `X.obs`.
    metric : {"euclidean", "cosine", "correlation"}, default "euclidean"
        The sums of squares are Euclidean. "cosine" and "correlation" first normalize the rows.
    use_rep : str, optional
        The AnnData representation: "X", or a key of `.obsm`. By default, as in scanpy, `.X` if it
        has at most 50 features, and otherwise "X_pca".
    noise : label or list of labels, default none
        The labels of rows to exclude. Under this convention, -1 is an ordinary cluster.
    sample_weight : array-like of shape (n_samples,), optional
        Row weights, or a column name. An integer weight equals that many copies of its row.
    convention : {"sklearn", "default", "dataframe"}, default "sklearn"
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
    float
        The index. It is 1 if no cluster has any scatter.

    Raises
    ------
    DegenerateClusteringError
        If there are fewer than two clusters, or every cluster is a singleton.
    ValueError
        If `X` contains NaN or infinity, or the labels or weights do not match its rows.

    See Also
    --------
    davies_bouldin_score : Scores each cluster against its most similar neighbor.

    References
    ----------
    T. Calinski and J. Harabasz, "A dendrite method for cluster analysis", Communications in
    Statistics 3(1), 1974.

    Examples
    --------
    >>> X, labels = [[0], [2], [10], [12]], [-1, -1, 1, 1]
    >>> calinski_harabasz_score(X, labels)
    50.0
    """
    return _forward_call(gpu_clustval.calinski_harabasz_score, **locals())
