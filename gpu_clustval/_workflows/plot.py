"""Plots of results. Each draws on `ax`, or on a new figure, and returns the axes."""

from typing import Any

import numpy as np

from gpu_clustval._errors import import_extra
from gpu_clustval._indices.davies_bouldin import DaviesBouldinResult
from gpu_clustval._indices.silhouette.api import SilhouetteResult
from gpu_clustval._rendering import charts
from gpu_clustval._rendering.charts import BLUE, GRAY, LIGHT_BLUE, RED, STATUS_COLORS, Curve
from gpu_clustval._rendering.formatting import abbreviate_name, to_builtin
from gpu_clustval._workflows.drift.monitor import DriftMonitor
from gpu_clustval._workflows.drift.results import History
from gpu_clustval._workflows.evaluate.figures import SilhouetteSample
from gpu_clustval._workflows.evaluate.result import Report
from gpu_clustval._workflows.selection.result import Selection, build_selection_curves

MAX_TICK_LABELS = 30
MAX_OUTLINE_POINTS = 20_000  # over all bands of the silhouette plot: several for each pixel


def plot_silhouette(result: SilhouetteResult | Report, *, ax: Any = None) -> Any:
    """Draw every cluster's silhouette values, the best cluster first.

    Each cluster is a band of its rows in descending order. Rows left of 0 are nearer to another
    cluster, and the dashed line is the mean.

    Parameters
    ----------
    result : SilhouetteResult or Report
        From `silhouette`, or from an `evaluate` that scored every row.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    TypeError
        If the result has no per-row values.
    ImportError
        If matplotlib is not installed.

    See Also
    --------
    silhouette : Computes the values.

    Examples
    --------
    >>> import gpu_clustval as cv
    >>> plot_silhouette(cv.silhouette([0, 1, 10, 11], [0, 0, 1, 1])).get_xlabel()
    'silhouette'
    """
    silhouette = result.silhouette if isinstance(result, Report) else result
    if not isinstance(silhouette, SilhouetteResult) or not len(silhouette.clusters):
        raise TypeError(
            "This plot needs per-row values: pass the result of silhouette or evaluate."
        )
    values = SilhouetteSample(np.asarray(silhouette.samples), np.asarray(silhouette.codes))
    groups = values.split_by_cluster(len(silhouette.clusters))
    ranking = (-silhouette.cluster_scores).argsort(kind="stable")
    groups, names = [groups[i] for i in ranking], silhouette.clusters[ranking]
    return _draw_silhouettes(groups, names, silhouette.score, ax)


def plot_selection(selection: Selection, *, ax: Any = None) -> Any:
    """Draw each index against k, with the chosen k marked.

    Each index has its own panel, whose y axis includes 0 so that noise is not magnified.
    The panels share the space of `ax`.

    Parameters
    ----------
    selection : Selection
        From `select_k`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The top panel, which is `ax` if that was given. Its `.figure` holds them all.

    Raises
    ------
    ImportError
        If matplotlib is not installed.

    See Also
    --------
    select_k : Computes the curves.

    Examples
    --------
    >>> import gpu_clustval as cv
    >>> selection = cv.select_k([0, 1, 2, 10, 11, 12, 20, 21, 22], range(2, 6), random_state=0)
    >>> [panel.get_ylabel() for panel in plot_selection(selection).figure.axes]
    ['Selection score', 'Silhouette', 'Davies-Bouldin', 'Calinski-Harabasz']
    """
    return _draw_panels(list(build_selection_curves(selection)), ax)


def plot_similarity(result: DaviesBouldinResult | Report, *, ax: Any = None) -> Any:
    """Draw the Davies-Bouldin similarity of every pair of clusters as a heatmap.

    A bright cell is a pair whose scatters are large relative to their centroids' distance.
    Similar clusters are adjacent, so that groups appear as blocks.

    Parameters
    ----------
    result : Report or DaviesBouldinResult
        From `evaluate`, or from `davies_bouldin(X, labels, similarity=True)`. Of more than 100
        clusters, a report keeps the 30 that overlap most.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    TypeError
        If the result has no similarity matrix.
    ImportError
        If matplotlib is not installed.

    See Also
    --------
    davies_bouldin : Computes the matrix.

    Examples
    --------
    >>> import gpu_clustval as cv
    >>> result = cv.davies_bouldin([0, 2, 10, 12], ["a", "a", "b", "b"], similarity=True)
    >>> [name.get_text() for name in plot_similarity(result).get_xticklabels()]
    ['a', 'b']
    """
    if isinstance(result, Report) and result._similarity is not None:
        matrix, names = result._similarity.matrix, result._similarity.clusters
    elif isinstance(result, DaviesBouldinResult) and result.similarity is not None:
        matrix, names = result.similarity, result.clusters
    else:
        raise TypeError(
            "This plot needs a report with Davies-Bouldin, or the result of "
            "davies_bouldin(X, labels, similarity=True)."
        )
    order, ax = charts.compute_leaf_order(matrix), _get_axes(ax, (7, 6))
    # Infinite cells take the top color, and the diagonal is masked.
    matrix = np.minimum(matrix, matrix.max(where=np.isfinite(matrix), initial=0) or 1)
    masked = np.ma.masked_array(matrix[np.ix_(order, order)], np.eye(len(matrix), dtype=bool))
    image = ax.imshow(masked, cmap="viridis", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, label="similarity (higher overlaps more)", shrink=0.8)
    _set_tick_labels(ax.xaxis, np.arange(len(names)), names[order], rotation=90)
    _set_tick_labels(ax.yaxis, np.arange(len(names)), names[order])
    return ax


def plot_drift(monitor: DriftMonitor, *, ax: Any = None) -> Any:
    """Draw a monitor's signals over its history.

    Each signal has its own panel, with its thresholds as dashed lines. Values beyond a
    threshold are orange or red, if their check raised an alert. The panels divide `ax`.

    Parameters
    ----------
    monitor : DriftMonitor
        A monitor with a history of checks.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The top panel, which is `ax` if that was given. Its `.figure` holds them all.

    Raises
    ------
    ImportError
        If matplotlib is not installed.

    See Also
    --------
    DriftMonitor : Keeps the history.

    Examples
    --------
    >>> import gpu_clustval as cv
    >>> X, labels = [0, 1, 2, 10, 11, 12] * 50, [0, 0, 0, 1, 1, 1] * 50
    >>> monitor = cv.DriftMonitor(X, labels)
    >>> check = monitor.check(X, labels)
    >>> plot_drift(monitor).get_ylabel()
    'Overlap'
    """
    return _draw_panels(list(History(monitor.history, monitor.thresholds).build_curves()), ax)


def _get_axes(ax: Any, size: tuple[float, float]) -> Any:
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", "plot", "Plotting")
    return pyplot.subplots(figsize=size, layout="constrained")[1]


def _set_tick_labels(axis: Any, positions: np.ndarray, names: np.ndarray, **style: Any) -> None:
    """Label as many positions as fit, with math parsing disabled."""
    spacing = np.ptp(positions) / MAX_TICK_LABELS if len(positions) > MAX_TICK_LABELS / 3 else 0
    indices = charts.select_ticks(positions, spacing)
    texts = [abbreviate_name(name, 24) for name in to_builtin(names[indices])]
    axis.set_ticks(
        positions[indices], texts, parse_math=False, usetex=False, fontsize="small", **style
    )


def _draw_silhouettes(groups: list[np.ndarray], names: np.ndarray, score: float, ax: Any) -> Any:
    """Draw each cluster's values in descending order, as one outline, in the order given."""
    ax = _get_axes(ax, (7, 6))
    from matplotlib.collections import PolyCollection

    sizes = np.array([len(group) for group in groups])
    gap = 0.1 * sizes.sum() / len(groups)
    tops = np.cumsum(sizes + gap) - sizes
    outlines = []
    for group, top in zip(groups, tops, strict=True):
        n_points = 2 + int(MAX_OUTLINE_POINTS * len(group) / sizes.sum())
        values = charts.sample_descending(group, n_points)
        edges = top + np.linspace(0, len(group), len(values) + 1)
        outlines.append(np.column_stack([[0, *values.repeat(2), 0], edges.repeat(2)]))
    ax.add_collection(
        PolyCollection(outlines, facecolors=[BLUE, LIGHT_BLUE], edgecolors="none", snap=False)
    )
    ax.axvline(0, color=GRAY, linewidth=0.8)
    ax.axvline(score, color=RED, linestyle="--", linewidth=1.2, label=f"mean {score:.3f}")
    xs = np.concatenate(outlines)[:, 0]
    low, high = xs.min(), xs.max()
    margin = 0.04 * (high - low or 1)
    ax.set(xlim=(low - margin, high + margin), ylim=(tops[-1] + sizes[-1] + gap, 0))
    ax.set(xlabel="silhouette", ylabel="cluster, best first")
    _set_tick_labels(ax.yaxis, tops + sizes / 2, names)
    ax.legend(loc="lower right")
    return ax


def _draw_panels(curves: list[Curve], ax: Any) -> Any:
    """Draw each curve in its own panel, stacked within the bounding box of `ax`.

    `ax` becomes the top panel, so that its title is above all panels.
    """
    ax = _get_axes(ax, (7, 2.5 + 1.1 * len(curves)))
    axes = [ax, *_split_axes(ax, len(curves))]
    for panel, curve in zip(axes, curves, strict=True):
        _draw_curve(panel, curve)
        panel.tick_params(labelbottom=panel is axes[-1])
    axes[-1].set_xlabel(curves[0].x_label)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", ncols=2)
    return ax


def _split_axes(ax: Any, count: int) -> list[Any]:
    """Shrink the axes to the top of `count` equal rows, and return new ones for the others."""
    if count == 1:
        return []
    if (spec := ax.get_subplotspec()) is not None:
        rows = spec.subgridspec(count, 1)
        ax.set_subplotspec(rows[0])
        return [ax.figure.add_subplot(rows[i], sharex=ax) for i in range(1, count)]
    left, bottom, width, height = ax.get_position().bounds
    step = height / count
    top, *others = [(left, bottom + step * i, width, 0.9 * step) for i in reversed(range(count))]
    ax.set_position(top)
    return [ax.figure.add_axes(box, sharex=ax) for box in others]


def _draw_curve(ax: Any, curve: Curve) -> None:
    values = np.where(np.isfinite(curve.y), curve.y, np.nan)
    ax.plot(curve.x, values, color=BLUE)
    ax.scatter(curve.x, values, s=16, color=curve.colors, zorder=3)
    if curve.interval is not None:
        ax.fill_between(curve.x, *curve.interval, color=BLUE, alpha=0.2, linewidth=0)
    if (k := curve.selected_x) is not None:
        ax.axvline(k, color=GRAY, linestyle="--", label=f"chosen: k = {k}")
    for status, value in curve.thresholds.items():
        ax.axhline(value, color=STATUS_COLORS[status], linestyle="--", linewidth=1, label=status)
    low, high = curve.y_range
    ax.set_ylim(low - 0.04 * (high - low), high + 0.1 * (high - low))
    # The drift signals' panels are so short that labels on one line would overlap.
    label = curve.title.replace(" ", "\n") if curve.thresholds else curve.title
    ax.set_ylabel(label, fontsize="small")
    ax.set_title(curve.direction, loc="right", fontsize="small")
    if curve.is_fraction:
        ax.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    ax.xaxis.get_major_locator().set_params(integer=True)
