"""The quality of `select_k`'s choice, compared with the single indices and the best k.

Every rule chooses among the same k-means fits. `--data` is as in the `ranking` benchmark.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

import gpu_clustval as cv
from bench.data import enlarge_embeddings, load_embeddings
from bench.harness import Targets
from bench.quality.ranking_sets import (
    LabeledSet,
    compute_ari,
    draw_centers,
    load_sets,
    run_benchmarks,
    stack_clusters,
)

EMBEDDING_KS = (2, 4, 7, 10, 20, 40, 75, 150, 300)
FIRST_SEED = 5000  # the rule was chosen on lower seeds


def create_rngs(count: int) -> Iterator[np.random.Generator]:
    return map(np.random.default_rng, range(FIRST_SEED, FIRST_SEED + count))


def make_mixture(rng: np.random.Generator, is_elongated: bool) -> LabeledSet:
    """Return unequal spherical clusters, or elongated ones of which half have heavy tails."""
    k, d = int(rng.integers(2, 11)), int(rng.choice([2, 3, 8, 32]))
    sizes = 20 + (600 * rng.dirichlet(np.full(k, rng.choice([1, 10])))).astype(int)
    spread = rng.uniform(6, 14) * (1.4 if is_elongated else 1) * k ** (1 / d) / np.sqrt(d)
    clusters = []
    for size in sizes:
        rows = rng.normal(size=(size, d))
        if is_elongated:
            rows = rng.standard_t(rng.choice([4, 50]), (size, d)) * rng.lognormal(0, 0.5, d)
            rows = rows @ np.linalg.qr(rng.normal(size=(d, d)))[0]
        clusters.append(rows * rng.lognormal(0, 0.3) + spread * rng.normal(size=d))
    return stack_clusters(clusters)


def make_near_pair(rng: np.random.Generator) -> LabeledSet:
    """Return unit Gaussians whose nearest two are 4.5 to 7 apart, and the others usually far."""
    k, d, n = rng.integers(3, 9), rng.choice([2, 2, 3, 5]), rng.choice([300, 1000])
    while True:
        centers = rng.uniform(-1, 1, (k, d)) * rng.choice([10, 20, 40])
        if 4.5 < pdist(centers).min() < 7:
            return stack_clusters([rng.normal(center, size=(n // k, d)) for center in centers])


def make_overlapping_pair(rng: np.random.Generator) -> LabeledSet:
    """Return two unit Gaussians that are 3.5 to 4.5 apart."""
    d, size = rng.choice([1, 2, 2, 3]), rng.choice([150, 500, 1500])
    offset = rng.uniform(3.5, 4.5) * np.eye(d)[0]
    return stack_clusters([rng.normal(center, size=(size, d)) for center in (0, offset)])


def add_outliers(labeled: LabeledSet, rng: np.random.Generator) -> LabeledSet:
    """Move one to three rows by 4 to 40 times the radius of the data."""
    X, direction = labeled[0], rng.normal(size=labeled[0].shape[1])
    distance = rng.choice([4, 10, 40]) * np.sqrt(X.var(axis=0).sum())
    X[: rng.integers(1, 4)] += distance * direction / np.linalg.norm(direction)
    return labeled


def sample_classes(X: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> LabeledSet:
    """Return 100 rows from each of two to six classes."""
    classes, sizes = np.unique(y, return_counts=True)
    chosen = rng.choice(classes[sizes >= 100], rng.integers(2, 7), replace=False)
    return stack_clusters([rng.choice(X[y == label], 100, replace=False) for label in chosen])


def list_ks_past_truth(truth: np.ndarray) -> range:
    return range(2, max(10, 3 * (truth.max() + 1) // 2) + 1)


def record_choices(
    targets: Targets,
    name: str,
    sets: Iterable[LabeledSet],
    list_ks: Callable[[np.ndarray], Iterable[int] | None] = list_ks_past_truth,
    minimum: float = 0,
) -> None:
    """The target is `minimum`, and at least the ARI of the best single index less 0.01."""
    totals: Counter[str] = Counter()
    n_sets = 0
    for X, truth, _ in sets:
        selection = cv.select_k(X, list_ks(truth), random_state=0)
        aris = {selection.best_k: compute_ari(truth, selection.labels)}
        for k in set(selection.votes.values()) - {selection.best_k}:  # a fit depends only on its k
            labels = cv.select_k(X, [k], method="calinski_harabasz", random_state=0).labels
            aris[k] = compute_ari(truth, labels)
        totals.update({rule: aris[k] for rule, k in selection.votes.items()})
        totals.update({"auto": aris[selection.best_k]})
        n_sets += 1
    if n_sets:
        means = {rule: total / n_sets for rule, total in totals.items()}
        score = means.pop("auto")
        detail = f"{n_sets} sets; " + ", ".join(f"{rule} {ari:.3f}" for rule, ari in means.items())
        minimum = max(minimum, round(max(means.values()) - 0.01, 3))
        targets.record(f"chosen k, {name}", score, " ARI", minimum=minimum, detail=detail)


def measure_embeddings(targets: Targets, directory: Path | None) -> None:
    sets = load_sets(directory, "embedding-sets.npz")
    record_choices(targets, "embedding sets, nine k", sets, lambda _: EMBEDDING_KS, 0.55)


def measure_default_search(targets: Targets, directory: Path | None) -> None:
    for file_name, minimum in (("embedding-sets.npz", 0.5), ("labelled-sets.npz", 0.47)):
        sets = load_sets(directory, file_name)
        record_choices(targets, f"{file_name}, default ks", sets, lambda _: None, minimum)


def measure_published(targets: Targets, directory: Path | None) -> None:
    record_choices(targets, "published sets", load_sets(directory, "labelled-sets.npz"))


def measure_generated(targets: Targets, _: Path | None) -> None:
    digits, packages = load_digits(), load_embeddings()
    sample_digits = partial(sample_classes, digits.data, digits.target)
    for name, make_set in {
        "spherical mixtures": partial(make_mixture, is_elongated=False),
        "elongated mixtures": partial(make_mixture, is_elongated=True),
        "mixtures with a near pair": make_near_pair,
        "two overlapping Gaussians": make_overlapping_pair,
        "two to six digits": sample_digits,
        "the same with outliers": lambda rng: add_outliers(sample_digits(rng), rng),
        "two to six Debian sections": partial(sample_classes, packages["X"], packages["section"]),
    }.items():
        record_choices(targets, name, map(make_set, create_rngs(25)))


def measure_levels(targets: Targets, _: Path | None) -> None:
    """Count the second levels that are reported for two-level and for flat mixtures."""
    n_sets, n_correct, n_false = 12, 0, 0
    for rng in create_rngs(n_sets):
        d, n_groups, n_topics = rng.choice([2, 8, 64]), rng.integers(2, 9), rng.integers(3, 7)
        distance = 7 + np.sqrt(d)
        groups = draw_centers(rng, n_groups, d, distance * rng.uniform(5, 8))
        nested = np.vstack([group + draw_centers(rng, n_topics, d, distance) for group in groups])
        flat = distance * np.eye(len(nested))
        selections = [
            cv.select_k(np.vstack(rng.normal(centers, size=(25, *centers.shape))), random_state=0)
            for centers in (nested, flat)
        ]
        levels = sorted([selections[0].best_k, selections[0].other_level_k or 0])
        n_correct += np.allclose(levels, [n_groups, len(nested)], rtol=0.1)
        n_false += selections[1].other_level_k is not None
    targets.record(f"both levels named, of {n_sets} hierarchies", n_correct, "", minimum=9)
    targets.record(f"a second level named, of {n_sets} flat mixtures", n_false, "", maximum=1)


def measure_no_clusters(targets: Targets, _: Path | None) -> None:
    claims = []
    for rng in create_rngs(20):
        d = int(rng.choice([2, 8, 64]))
        gaussian = rng.normal(size=(600, d))
        for X in (rng.random((600, d)), gaussian, gaussian * rng.lognormal(0, 1, d)):
            claims.append(cv.select_k(X, random_state=0).has_structure is not False)
    name = f"structure not rejected in {len(claims)} uniform and Gaussian sets"
    targets.record(name, 100 * float(np.mean(claims)), "%", maximum=5)


def measure_other_seeds(targets: Targets, _: Path | None) -> None:
    X, warnings = load_embeddings()["X"], {True: [], False: []}
    for rng, ks in zip(create_rngs(4), [range(2, 13), range(5, 15)] * 2, strict=True):
        rows = rng.choice(X, 500, replace=False)
        runs = [cv.select_k(rows, ks, random_state=seed) for seed in range(5)]
        varies = len({run.best_k for run in runs}) > 1
        warnings[varies] += [bool(run.other_seed_k or run.near_ties) for run in runs]
    for varies, values in warnings.items():
        name = f"warnings in {len(values)} runs whose k {'varies' if varies else 'is constant'}"
        targets.record(name, sum(values), "")


def measure_million_ranking(targets: Targets, _: Path | None) -> None:
    """Rank k-means labelings of a million jittered embeddings with three seeds."""
    X, sources = enlarge_embeddings(1_000_000)
    labelings = [load_embeddings()[name][sources] for name in ("k10", "k100", "k1000")]
    scores = np.array(
        [[cv.overall_score(X, y, random_state=seed) for y in labelings] for seed in range(3)]
    )
    n_orders = len(np.unique(scores.argsort(axis=1), axis=0))
    detail = f"means {scores.mean(axis=0).round(3)}, deviations {scores.std(axis=0).round(4)}"
    name = "distinct rankings of k = 10, 100 and 1,000 over 3 seeds, 1M x 384"
    targets.record(name, n_orders, "", maximum=1, detail=detail)


def measure_thousand_clusters(targets: Targets, _: Path | None) -> None:
    """Choose k for 1,000 Gaussians, centered on real embeddings' 64 principal components."""
    rng, embeddings = np.random.default_rng(0), load_embeddings()
    centers = embeddings["X"][np.unique(embeddings["k1000"], return_index=True)[1]]
    centers = PCA(64, random_state=0).fit_transform(centers)
    X = rng.choice(centers, 100_000) + 0.06 * rng.standard_normal((100_000, 64), np.float32)
    options = {"ks": (500, 1000, 2000), "metric": "cosine", "n_init": 1, "max_iter": 8}
    best_ks = [cv.select_k(X, random_state=seed, **options).best_k for seed in range(3)]
    name = "seeds of 3 that choose k = 1,000, 100,000 x 64"
    targets.record(name, best_ks.count(1000), "", minimum=3, detail=f"chosen: {best_ks}")


def run_subcommand(arguments: list[str]) -> int:
    benchmarks = [value for name, value in globals().items() if name.startswith("measure_")]
    return run_benchmarks(__doc__, benchmarks, arguments)
