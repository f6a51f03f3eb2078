"""The exact silhouette by a forced solver, so that small inputs reach every code path."""

from gpu_clustval._indices.base import run_index
from gpu_clustval._indices.silhouette.api import build_result
from gpu_clustval._indices.silhouette.exact import compute_exact_silhouettes
from gpu_clustval._inputs.options import Options

EUCLIDEAN_SOLVERS = ["brute_force", "pruned", "covariances"]
SOLVERS = [*EUCLIDEAN_SOLVERS, "prefix_sums"]


def compute_silhouette_by(solver, X, labels, metric=None, **options):
    def compute_result(stats):
        return build_result(stats, *compute_exact_silhouettes(stats, forced=solver))

    return run_index(compute_result, X, labels, Options(metric=metric, **options), None)


def compute_score_by(solver, X, labels, metric=None, **options):
    """Return the mean alone, which leaves the rows' values on the backend."""

    def score(stats):
        values, clustering = compute_exact_silhouettes(stats, forced=solver)[0], stats.clustering
        total = stats.executor.sum_by_cluster(clustering.n_clusters, values).sum()
        return float(total / clustering.totals.sum())

    return run_index(score, X, labels, Options(metric=metric, **options), None)
