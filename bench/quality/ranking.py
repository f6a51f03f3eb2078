"""The quality of `compare`'s first pick, compared with baselines and the best candidate.

A pick's quality is its adjusted Rand index (ARI) with the true labels, with each of its noise rows
as a singleton cluster. `--data` names a directory with labelled-sets.npz (arrays NAME.X and NAME.y)
and embedding-sets.npz (also NAME.candidates, with one labeling per row).
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from sklearn.cluster import DBSCAN, HDBSCAN, KMeans
from sklearn.neighbors import NearestNeighbors

import gpu_clustval as cv
from bench.harness import Targets
from bench.quality import ranking_sets
from bench.quality.ranking_sets import LabeledSet, compute_ari

HELD_OUT_SEEDS = range(6, 9)


def fit_candidates(X: np.ndarray, k: int) -> Iterator[np.ndarray]:
    """Yield the labelings of a parameter sweep over three algorithms, poor settings included."""
    distances = NearestNeighbors(n_neighbors=5).fit(X).kneighbors()[0][:, -1]
    radii = np.quantile(distances, [0.02, 0.1, 0.3, 0.6, 0.8, 0.9, 0.97, 0.99])
    radii[-1] *= 1.5
    for radius in radii:
        yield DBSCAN(max(radius, 1e-9), min_samples=6).fit_predict(X)
    for size in (5, 10, 20, 40):
        yield HDBSCAN(size, copy=True).fit_predict(X)
    for n_clusters in np.unique([2, max(2, k // 2), k, k + 1, 2 * k]):
        yield KMeans(n_clusters, n_init=3, random_state=0).fit_predict(X)


def score_picks(labeled: LabeledSet) -> list[float]:
    """Return the ARI of the picks by the overall score, the silhouette and DBCV, and the best."""
    X, truth, candidates = labeled
    candidates = candidates or list(fit_candidates(X, truth.max() + 1))
    candidates = [labels for labels in candidates if labels.max() > 0]
    result = cv.compare(X, candidates, indices=["silhouette", "dbcv"])
    table, aris = result.table, [compute_ari(truth, candidates[name]) for name in result.ranking]
    # Noise rows count as 0 in the silhouette, as they do in DBCV.
    baselines = np.nanargmax([table["silhouette"] * table["coverage"], table["dbcv"]], axis=1)
    return [aris[0], *(aris[position] for position in baselines), max(aris)]


def record_picks(
    targets: Targets, name: str, sets: Iterable[LabeledSet], minimum: float = 0
) -> None:
    """The target is `minimum`, and at least the silhouette's ARI."""
    if rows := [score_picks(labeled) for labeled in sets]:
        score, silhouette, dbcv, best = np.mean(rows, axis=0)
        detail = f"{len(rows)} sets; silhouette {silhouette:.3f}, DBCV {dbcv:.3f}, best {best:.3f}"
        minimum = max(minimum, silhouette)
        targets.record(f"first pick, {name}", score, " ARI", minimum=minimum, detail=detail)


def measure_embeddings(targets: Targets, directory: Path | None) -> None:
    sets = ranking_sets.load_sets(directory, "embedding-sets.npz")
    record_picks(targets, "embedding sets", sets, minimum=0.62)


def measure_published(targets: Targets, directory: Path | None) -> None:
    sets = ranking_sets.load_sets(directory, "labelled-sets.npz")
    record_picks(targets, "published sets", sets, minimum=0.72)


def measure_generated(targets: Targets, _: Path | None) -> None:
    record_picks(targets, "generated sets", ranking_sets.generate_sets(HELD_OUT_SEEDS), minimum=0.9)


def measure_bundled(targets: Targets, _: Path | None) -> None:
    record_picks(targets, "digits and wine", ranking_sets.load_scikit_learn_sets())
    record_picks(targets, "Debian sections", ranking_sets.load_debian_sets())


def run_subcommand(arguments: list[str]) -> int:
    benchmarks = (measure_embeddings, measure_published, measure_generated, measure_bundled)
    return ranking_sets.run_benchmarks(__doc__, benchmarks, arguments)
