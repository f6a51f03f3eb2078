"""How often `evaluate`'s advice is right, beside simple baselines.

`--data` names a directory with `embedding-sets.npz` and `labelled-sets.npz`. Each holds NAME.X and
NAME.y for its sets. The first also holds clusterings, as NAME.candidates and NAME.names.
"""

import argparse
import importlib.util
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import NearestNeighbors

import gpu_clustval as cv
from bench.data import (
    compute_kmeans_labels,
    enlarge_embeddings,
    load_embeddings,
    synthesize_embeddings,
)
from bench.harness import Targets
from bench.quality import advice_sets as sets

type Settings = argparse.Namespace


def _iter_rngs(settings: Settings, divisor: int = 1) -> Iterator[tuple[int, np.random.Generator]]:
    trials = range(max(settings.trials // divisor, 1))
    return ((trial, np.random.default_rng(settings.seed + trial)) for trial in trials)


def _record_rate(targets: Targets, name: str, outcomes: list[bool], **bounds: float) -> None:
    detail = f"{sum(outcomes)} of {len(outcomes)}"
    targets.record(name, 100 * sum(outcomes) / len(outcomes), "%", detail=detail, **bounds)


def _iter_sets(settings: Settings, file: str) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    arrays = np.load(settings.data / file)
    for name in (key.removesuffix(".X") for key in arrays if key.endswith(".X")):
        yield name, arrays[f"{name}.X"].astype(np.float32), arrays[f"{name}.y"].astype(int)


def _find_nearest_classes(X: np.ndarray, truth: np.ndarray) -> np.ndarray:
    centroids = [X[truth == label].mean(axis=0) for label in range(truth.max() + 1)]
    return cdist(centroids, centroids).argsort(axis=1)[:, 1]


def _get_changed_labels(report: cv.Report) -> set[int]:
    merges = report.merge_candidates
    return {*merges["cluster"], *merges["other"], *report.split_candidates["cluster"]}


def measure_mixtures(targets: Targets, settings: Settings) -> None:
    cuts, joins, false_advice = [], [], []
    for trial, rng in _iter_rngs(settings):
        shape, d = sets.SHAPES[trial % 6], sets.FEATURE_COUNTS[trial // 6 % 6]
        X, truth = sets.make_mixture(rng, shape, d, k=8)
        labels, pieces, joined = sets.plant_cut_and_join(rng, X, truth, int(rng.integers(2, 6)))
        report = cv.evaluate(X, labels, n_suspects=0)
        # k-means cuts single outliers off a heavy tail, which the report names as singletons.
        large = [piece for piece in pieces if np.count_nonzero(labels == piece) > 3]
        if len(large) > 1:
            cuts.append(len(set(report.refine_labels()[np.isin(labels, large)])) == 1)
        joins.append(joined in report.split_candidates["cluster"])
        changed = _get_changed_labels(report)
        false_advice += [label in changed for label in set(labels) - {joined, *pieces}]
    _record_rate(targets, "mixtures: cuts undone", cuts, minimum=90)
    _record_rate(targets, "mixtures: joins found", joins, minimum=95)
    _record_rate(targets, "mixtures: other clusters changed", false_advice, maximum=1)


def measure_hard_joins(targets: Targets, settings: Settings) -> None:
    nearest, several = [], []
    for trial, rng in _iter_rngs(settings, 4):
        X, truth = sets.make_mixture(rng, sets.SHAPES[trial % 2], (2, 8, 64)[trial % 3], k=8)
        subset = rng.random(len(X)) < (0.1, 0.2, 0.6)[trial // 3 % 3]
        X, truth = X[subset], truth[subset]
        labels = np.where(truth == _find_nearest_classes(X, truth)[0], 0, truth)
        nearest.append(0 in cv.evaluate(X, labels).split_candidates["cluster"])
        several.append(bool(cv.evaluate(X, sets.fit_kmeans(X, 2 + trial % 2)).split_candidates))
    _record_rate(targets, "small mixtures: joins of nearest clusters found", nearest, minimum=90)
    _record_rate(targets, "8 clusters labeled as 2 or 3: a split found", several, minimum=90)


def measure_correct_labels(targets: Targets, settings: Settings) -> None:
    curved, adjacent = [], []
    for trial, rng in _iter_rngs(settings, 2):
        make = (make_moons, partial(make_circles, factor=rng.uniform(0.3, 0.5)))[trial % 2]
        n, noise = int(rng.choice([200, 500, 2000])), rng.uniform(0.02, 0.1)
        X, labels = make(n, noise=noise, random_state=settings.seed + trial)
        # A distant third cluster isolates the other two as a group.
        X, labels = np.vstack([X, rng.normal(10, 0.3, (n, 2))]), np.append(labels, [2] * n)
        curved.append(bool(_get_changed_labels(cv.evaluate(X, labels, n_suspects=0))))
        pair = sets.make_adjacent_pair(rng, (2, 8, 64)[trial % 3], is_elongated=bool(trial % 2))
        adjacent.append(bool(_get_changed_labels(cv.evaluate(*pair, n_suspects=0))))
    _record_rate(targets, "rings and moons changed", curved, maximum=2)
    _record_rate(targets, "adjacent clusters changed", adjacent, maximum=2)


def _assess_structure(X: np.ndarray, labels: np.ndarray) -> bool | None:
    return cv.evaluate(X, labels, indices="inertia").has_structure


def measure_structure(targets: Targets, settings: Settings) -> None:
    for kind in sets.CLOUDS:
        results = [
            _assess_structure(*sets.make_cloud(rng, kind)) for _, rng in _iter_rngs(settings, 2)
        ]
        _record_rate(targets, f"{kind}: False", [each is False for each in results], minimum=90)
        _record_rate(targets, f"{kind}: True", [each is True for each in results], maximum=2)
    followed, ignored = [], []
    for trial, rng in _iter_rngs(settings):
        cases = sets.make_grouped_rows(rng, sets.GROUPINGS[trial % len(sets.GROUPINGS)])
        for results, case in zip((followed, ignored), cases, strict=True):
            results.append(_assess_structure(*case) is True)
    _record_rate(targets, "labels that follow groups: True", followed, minimum=95)
    _record_rate(targets, "labels that cut across groups: True", ignored, maximum=5)


def measure_published_structure(targets: Targets, settings: Settings) -> None:
    for file in ("labelled-sets.npz", "embedding-sets.npz"):
        results = {name: _assess_structure(X, y) for name, X, y in _iter_sets(settings, file)}
        misses = ", ".join(f"{name}: {each}" for name, each in results.items() if not each)
        rate = 100 * Counter(results.values())[True] / len(results)
        targets.record(f"{file}: has structure", rate, "%", minimum=85, detail=misses)


def _rank_by_baselines(X: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Return each baseline's label quality for each row. Lower is more suspect."""
    neighbors = NearestNeighbors(n_neighbors=10).fit(X).kneighbors()[1]
    votes = (labels[neighbors][:, :, None] == np.arange(labels.max() + 1)).sum(axis=1)
    margins = votes[np.arange(len(X)), labels] - votes.max(axis=1)
    qualities = {
        "silhouette": cv.silhouette_samples(X, labels),
        "10-neighbor vote": margins + np.random.default_rng(0).random(len(X)) / 2,
    }
    if importlib.util.find_spec("cleanlab"):
        from cleanlab.rank import get_label_quality_scores

        model, folds = LogisticRegression(C=10), KFold(5, shuffle=True, random_state=0)
        scaled = X / np.linalg.norm(X, axis=1).mean()
        probabilities = cross_val_predict(model, scaled, labels, cv=folds, method="predict_proba")
        for method in ("self_confidence", "normalized_margin"):
            scores = get_label_quality_scores(labels, probabilities, method=method)
            qualities[f"cleanlab, {method}"] = scores
    return qualities


def measure_suspects(targets: Targets, settings: Settings) -> None:
    """Move 5% of the rows to the class with the nearest centroid, and list as many suspects."""
    precisions: dict[str, list[float]] = {}
    for _, X, truth in _iter_sets(settings, "embedding-sets.npz"):
        planted = np.random.default_rng(0).choice(len(X), len(X) // 20, replace=False)
        labels = truth.copy()
        labels[planted] = _find_nearest_classes(X, truth)[truth[planted]]
        listed = {"suspects": cv.evaluate(X, labels, n_suspects=len(planted)).suspects["row"]}
        for name, qualities in _rank_by_baselines(X, labels).items():
            listed[name] = qualities.argsort()[: len(planted)]
        for name, rows in listed.items():
            precisions.setdefault(name, []).append(np.isin(planted, rows).mean())
    for name, values in precisions.items():
        minimum, detail = 0.73 if name == "suspects" else None, " ".join(f"{x:.2f}" for x in values)
        targets.record(f"precision: {name}", np.mean(values), "", minimum=minimum, detail=detail)


def _merge_pairs(labels: np.ndarray, *tables: cv.Table) -> np.ndarray:
    merged = labels.copy()
    for pair in (pair for table in tables for pair in table):
        first, second = (merged[labels == pair[key]][0] for key in ("cluster", "other"))
        merged[merged == first] = second
    return merged


def measure_refinement(targets: Targets, settings: Settings) -> None:
    """Apply the advice to the true classes, and to the k-means labels nearest to them in count."""
    arrays, changes, joins = np.load(settings.data / "embedding-sets.npz"), {}, []
    for name, X, truth in _iter_sets(settings, "embedding-sets.npz"):
        pool = zip(arrays[f"{name}.names"], arrays[f"{name}.candidates"].astype(int), strict=True)
        fits = [labels for key, labels in pool if key.startswith("kmeans")]
        fit = min(fits, key=lambda labels: abs(np.log((labels.max() + 1) / (truth.max() + 1))))
        for kind, labels in (("k-means", fit), ("classes", truth)):
            report = cv.evaluate(X, labels, n_suspects=0)
            merges = report.merge_candidates
            for advice, result in (
                ("merge_candidates", _merge_pairs(labels, merges)),
                ("refine_labels", report.refine_labels()),
                (
                    "baseline, all overlaps merged",
                    _merge_pairs(labels, merges, report.confusable_pairs),
                ),
            ):
                change = adjusted_rand_score(truth, result) - adjusted_rand_score(truth, labels)
                changes.setdefault(f"{kind}: {advice}", []).append(change)
        for _, rng in _iter_rngs(settings, 18):
            first, second = rng.choice(np.flatnonzero(np.bincount(truth) >= 20), 2, replace=False)
            refined = cv.evaluate(
                X, np.where(truth == second, first, truth), n_suspects=0
            ).refine_labels()
            rows = np.isin(truth, [first, second])
            joins.append(adjusted_rand_score(truth[rows], refined[rows]) > 0.7)
    for name, values in changes.items():
        minimum, detail = (
            None if "baseline" in name else -0.01,
            " ".join(f"{x:z.3f}" for x in values),
        )
        targets.record(
            f"worst change in ARI, {name}", min(values), "", minimum=minimum, detail=detail
        )
    _record_rate(targets, "joins of two random classes undone", joins, minimum=70)


def measure_jittered_seeds(targets: Targets, settings: Settings) -> None:
    """Each row has near-duplicates, so each cluster is a set of tight groups."""
    X, source_indices = enlarge_embeddings(settings.rows)
    _compare_seeds(targets, settings, X, load_embeddings()["k1000"][source_indices])


def measure_distinct_seeds(targets: Targets, settings: Settings) -> None:
    X = synthesize_embeddings(settings.rows)
    _compare_seeds(targets, settings, X, compute_kmeans_labels(X, 1000))


def _compare_seeds(targets: Targets, settings: Settings, X: np.ndarray, truth: np.ndarray) -> None:
    """Compare three seeds on 1,000 clusters, with ten joins, ten cuts and ten label errors."""
    rng = np.random.default_rng(settings.seed)
    joined, kept, cut = rng.choice(
        np.flatnonzero(np.bincount(truth) > len(X) / 1000), (3, 10), False
    )
    table = np.arange(1000)
    table[joined] = kept
    labels = table[truth] + 1000 * (np.isin(truth, cut) & (rng.random(len(X)) < 0.5))
    errors = rng.choice(len(X), 10, replace=False)
    labels[errors] = rng.integers(1000, size=10)
    planted = {"merge_candidates": cut, "split_candidates": kept, "suspects": errors}
    reports = [cv.evaluate(X, labels, metric="cosine", random_state=seed) for seed in range(3)]
    _record_rate(
        targets, "has structure", [bool(each.has_structure) for each in reports], minimum=100
    )
    for name in (*planted, "confusable_pairs"):
        keys = ["row"] if name == "suspects" else ["cluster", "other"]
        tables = [getattr(report, name) for report in reports]
        listed = [
            {tuple(row[key] for key in keys if key in row) for row in table} for table in tables
        ]
        jaccard = np.mean([len(a & b) / len(a | b) for a, b in itertools.combinations(listed, 2)])
        detail = f"{', '.join(str(len(each)) for each in listed)} listed"
        if name in planted:
            counts = [np.isin(planted[name], table[keys[0]]).sum() for table in tables]
            detail += f"; {', '.join(map(str, counts))} of 10 planted"
        targets.record(f"{name}: Jaccard across seeds", jaccard, "", minimum=0.8, detail=detail)


_SYNTHETIC = {
    "mixtures": measure_mixtures,
    "hard joins": measure_hard_joins,
    "correct labels": measure_correct_labels,
    "structure": measure_structure,
    "seeds, jittered": measure_jittered_seeds,
    "seeds, distinct": measure_distinct_seeds,
}
_PUBLISHED = {
    "published": measure_published_structure,
    "suspects": measure_suspects,
    "refinement": measure_refinement,
}


def run_subcommand(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.quality advice", description=__doc__)
    choices = ", ".join(_SYNTHETIC | _PUBLISHED)
    parser.add_argument("pattern", nargs="?", default="", help=f"selects among: {choices}")
    parser.add_argument("--data", type=Path, help=f"needed by: {', '.join(_PUBLISHED)}")
    parser.add_argument("--trials", type=int, default=144, help="the number of mixtures")
    parser.add_argument("--seed", type=int, default=2000, help="the first trial's seed")
    parser.add_argument("--rows", type=int, default=1_000_000, help="for the seeds benchmarks")
    settings = parser.parse_args(arguments)
    available = _SYNTHETIC | _PUBLISHED if settings.data else _SYNTHETIC
    selected = [
        function for name, function in available.items() if re.search(settings.pattern, name)
    ]
    if not selected:
        parser.error(f"{settings.pattern!r} matches none of: {', '.join(available)}. See --data.")
    targets = Targets()
    for function in selected:
        function(targets, settings)
    return int(targets.n_misses > 0)
