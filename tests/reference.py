"""Reference implementations: direct differences in extended precision, with no shared code."""

import numpy as np

EXTENDED_DTYPE = np.longdouble
# On Windows and on Apple's processors, long double is only double.
HAS_EXTENDED_PRECISION = np.finfo(EXTENDED_DTYPE).eps < np.finfo(np.float64).eps


def to_extended(X):
    X = np.asarray(X).astype(EXTENDED_DTYPE)
    return X.reshape(len(X), -1)


def normalize_rows(X, metric):
    X = to_extended(X)
    if metric == "correlation":
        X = X - X[:, :1]
        X = X - X.mean(axis=1, keepdims=True)
    return X / np.sqrt((X * X).sum(axis=1, keepdims=True))


def compute_distances(A, B, metric="euclidean", p=2):
    if metric in ("cosine", "correlation"):
        return (
            compute_distances(normalize_rows(A, metric), normalize_rows(B, metric), "sqeuclidean")
            / 2
        )
    formulas = {
        "euclidean": lambda differences: np.sqrt((differences * differences).sum(axis=1)),
        "sqeuclidean": lambda differences: (differences * differences).sum(axis=1),
        "manhattan": lambda differences: differences.sum(axis=1),
        "chebyshev": lambda differences: differences.max(axis=1),
        "minkowski": lambda differences: (differences**p).sum(axis=1) ** (1 / EXTENDED_DTYPE(p)),
    }
    return np.array([formulas[metric](np.abs(B - row)) for row in A])


def drop_noise(X, labels):
    labels = np.asarray(labels)
    keep = labels >= 0
    return to_extended(X)[keep], labels[keep], keep


def compute_mean_distances(X, labels, metric="euclidean", p=2):
    """Return the (rows, clusters) mean distances, including each row's zero distance to itself."""
    D = compute_distances(X, X, metric, p)
    return np.stack([D[:, labels == c].mean(axis=1) for c in np.unique(labels)], axis=1)


def compute_silhouette(X, labels, metric="euclidean", p=2):
    """Return every row's value, with 0 for noise, and their mean without the noise."""
    X, labels, keep = drop_noise(X, labels)
    means = compute_mean_distances(X, labels, metric, p)
    _, codes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    values = np.zeros(len(X), EXTENDED_DTYPE)
    for i, code in enumerate(codes):
        if sizes[code] > 1:
            a = means[i, code] * sizes[code] / (sizes[code] - 1)
            b = np.delete(means[i], code).min()
            values[i] = (b - a) / max(a, b) if max(a, b) else 0
    samples = np.zeros(len(keep))
    samples[keep] = values
    return samples, float(values.mean())


def _split_clusters(X, labels, metric):
    """Return the clusters and their means, of normalized rows or relative to the first row."""
    X, labels, _ = drop_noise(X, labels)
    X = normalize_rows(X, metric) if metric in ("cosine", "correlation") else X - X[0]
    groups = [X[labels == c] for c in np.unique(labels)]
    return groups, np.array([group[0] + (group - group[0]).mean(axis=0) for group in groups])


def compute_davies_bouldin(X, labels, metric="euclidean", p=2, q=1, by_size=False):
    groups, centroids = _split_clusters(X, labels, metric)
    scatter = np.array(
        [
            (compute_distances(c[None], group, metric, p) ** q).mean() ** (1 / EXTENDED_DTYPE(q))
            for group, c in zip(groups, centroids, strict=True)
        ]
    )
    separations = compute_distances(centroids, centroids, metric, p)
    np.fill_diagonal(separations, np.inf)
    worst = ((scatter[:, None] + scatter) / separations).max(axis=1)
    return float(np.average(worst, weights=[len(g) for g in groups] if by_size else None))


def _compute_sums_of_squares(X, labels):
    groups, centroids = _split_clusters(X, labels, "euclidean")
    sizes = np.array([len(group) for group in groups])
    within = sum(((g - c) ** 2).sum() for g, c in zip(groups, centroids, strict=True))
    between_sum = sizes @ ((centroids - sizes @ centroids / sizes.sum()) ** 2).sum(axis=1)
    return within, between_sum, sizes


def compute_inertia(X, labels):
    return float(_compute_sums_of_squares(X, labels)[0])


def compute_calinski_harabasz(X, labels):
    within, between_sum, sizes = _compute_sums_of_squares(X, labels)
    return float(between_sum / within * (sizes.sum() - len(sizes)) / (len(sizes) - 1))


def compute_simplified_silhouette(X, labels, metric="euclidean"):
    groups, centroids = _split_clusters(X, labels, metric)
    values = []
    for cluster, group in enumerate(groups):
        for row in compute_distances(group, centroids, metric):
            a, b = row[cluster], np.delete(row, cluster).min()
            values.append((b - a) / max(a, b) if len(group) > 1 else 0)
    return float(np.mean(values))


def compute_dunn(X, labels, metric="euclidean"):
    X, labels, _ = drop_noise(X, labels)
    D, same = compute_distances(X, X, metric), labels[:, None] == labels
    return float(D[~same].min() / D[same].max())


def _compute_prim_edges(reach):
    """Return Prim's edges from row 0, where the first minimum wins."""
    best, parent, unvisited, edges, row = {}, {}, list(range(1, len(reach))), [], 0
    while unvisited:
        for other in unvisited:
            if reach[row, other] < best.get(other, np.inf):
                best[other], parent[other] = reach[row, other], row
        row = min(unvisited, key=best.get)
        unvisited.remove(row)
        edges.append((parent[row], row, best[row]))
    return edges


def compute_dbcv(X, labels, metric="sqeuclidean", sort_rows=True):
    n_rows = len(X)
    X, labels, _ = drop_noise(X, labels)
    clusters = []
    for label in np.unique(labels):
        rows = X[labels == label]
        if len(rows) < 2:
            continue
        if sort_rows:
            keys = (
                rows / np.sqrt((rows**2).sum(axis=1, keepdims=True)) if metric == "cosine" else rows
            )
            rows = rows[sorted(range(len(rows)), key=lambda i, keys=keys: tuple(keys[i]))]
        D, d = compute_distances(rows, rows, metric), X.shape[1]
        cores = np.zeros(len(rows), EXTENDED_DTYPE)
        for i, line in enumerate(D):
            if line.any():
                logs = np.sort(-d * np.log(line[line > 0]))
                cores[i] = np.exp(
                    -(np.logaddexp.reduce(logs) - np.log(EXTENDED_DTYPE(len(rows) - 1))) / d
                )
        edges = _compute_prim_edges(np.maximum(D, np.maximum(cores[:, None], cores)))
        inner = np.bincount([end for edge in edges for end in edge[:2]]) > 1
        between_inner = [length for a, b, length in edges if inner[a] and inner[b]]
        sparseness = max(between_inner or [length for _, _, length in edges])
        inner = inner if inner.any() else ~inner
        clusters.append((rows[inner], cores[inner], sparseness, len(rows)))
    total = 0
    for i, (rows, cores, sparseness, size) in enumerate(clusters):
        separation = min(
            np.maximum(
                compute_distances(rows, other, metric), np.maximum(cores[:, None], other_cores)
            ).min()
            for j, (other, other_cores, _, _) in enumerate(clusters)
            if j != i
        )
        if max(separation, sparseness):
            total += size / n_rows * (separation - sparseness) / max(separation, sparseness)
    return float(total)
