"""The drift monitor's false alarms, detections and novelty scores, beside simpler methods.

Batches are seeded, and drawn from rows that the baseline lacks. Half of the monitors use cosine,
and half of the batches have labels. The "peer" benchmarks need `pip install evidently`.
"""

import itertools
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min, roc_auc_score

import gpu_clustval as cv
from bench.data import EMBEDDINGS_PATH, load_embeddings, make_blobs
from bench.harness import Targets
from bench.quality.drift_data import (
    DRIFTS,
    Batch,
    Split,
    add_segment,
    fit_kmeans,
    hold_out_section,
    iterate_splits,
    mislabel_rows,
)

POPULATIONS = ("embeddings", "table")
METRICS = ("euclidean", "cosine")
# Every other Debian section of 500 packages or more. The search was tuned on the rest.
SECTIONS = (
    *("devel", "fonts", "gnu-r", "graphics", "java", "libdevel", "lisp"),
    *("net", "perl", "python", "rust", "sound", "utils"),
)
# Optional labeled sets for the novelty benchmark, as arrays NAME.X and NAME.y.
LABELED_SETS_PATH = EMBEDDINGS_PATH.with_name("embedding-sets.npz")


def run_checks(
    splits: Iterable[Split],
    counts_by_size: dict[int, int],
    draw_batch: Callable[[Split, int], Batch] = Split.draw_batch,
    always_labeled: bool = False,
) -> Iterator[cv.DriftCheck]:
    """Yield each monitor's checks. By default, every other batch has its labels."""
    for split, metric in zip(splits, itertools.cycle(METRICS), strict=False):
        monitor = cv.DriftMonitor(*split.baseline, metric=metric)
        for n_rows, count in counts_by_size.items():
            for index in range(count):
                X, labels = draw_batch(split, n_rows)
                yield monitor.check(X, labels if always_labeled or index % 2 else None)


def record_rate(targets: Targets, name: str, flags: list[bool], **bounds: float) -> None:
    detail = f"{sum(flags)} of {len(flags):,}"
    targets.record(name, 100 * float(np.mean(flags)), "%", detail=detail, **bounds)


def record_alarms(
    targets: Targets, name: str, checks: Iterable[cv.DriftCheck], **bounds: float
) -> None:
    record_rate(targets, name, [check.status != "ok" for check in checks], **bounds)


def measure_false_alarms(targets: Targets) -> None:
    for name, k in itertools.product(POPULATIONS, (5, 100, 1000)):
        splits = iterate_splits(name, k, max(5000, 20 * k), count=4)
        checks = run_checks(splits, {50: 60, 500: 55, 5000: 10})
        record_alarms(targets, f"no drift, {name}, k = {k}", checks, maximum=1)


def measure_fitted_baselines(targets: Targets) -> None:
    for name in POPULATIONS:
        splits = iterate_splits(name, 50, 1000, count=20, is_fitted=True)
        checks = run_checks(splits, {50: 10, 500: 11, 5000: 4})
        record_alarms(targets, f"no drift, {name}, k = 50 fitted on 1,000 rows", checks, maximum=1)


def measure_mixtures(targets: Targets) -> None:
    for name, parameters in {
        "near-duplicate clusters": (20, 200, 3, [1e-3, *[1] * 9], 3000),
        "unequal radii": (8, 10, 8, np.geomspace(0.2, 4, 10), 3000),
        "1,000 clusters of 15 rows": (4, 1000, 30, 1, 15_000),
        "a baseline of 30 rows": (30, 2, 4, 1, 30),
    }.items():
        splits = (Split.from_mixture(*parameters, seed) for seed in range(4))
        checks = run_checks(splits, {60: 12, 1000: 11, 6000: 2})
        record_alarms(targets, f"no drift, {name}", checks, maximum=1)


def measure_duplicates(targets: Targets) -> None:
    for name in POPULATIONS:
        checks = defaultdict(list)
        for split in iterate_splits(name, 20, 1000, count=10, is_fitted=True):
            X, labels = split.baseline
            monitors = {
                "": cv.DriftMonitor(X, labels),
                "baseline and ": cv.DriftMonitor(X.repeat(4, axis=0), labels.repeat(4)),
            }
            for n_rows, (text, monitor) in itertools.product((100, 300, 700), monitors.items()):
                batch = split.draw_batch(n_rows)[0]
                checks[f"{text}batch"].append(monitor.check(batch.repeat(4, axis=0)))
        for text, results in checks.items():
            record_alarms(targets, f"no drift, {name}, {text} rows 4 times", results, maximum=5)


def _refit_labels(k: int, split: Split, n_rows: int) -> Batch:
    X = split.draw_batch(n_rows)[0]
    return X, fit_kmeans(X, k, int(split.rng.integers(1 << 30))).labels_


def measure_labels(targets: Targets) -> None:
    for name in POPULATIONS:
        refitted, mislabeled = [], []
        for k, counts in ((5, {50: 15, 500: 15, 5000: 1}), (50, {500: 13, 5000: 1})):
            splits = list(iterate_splits(name, k, 5000, count=4, is_fitted=True))
            refitted += run_checks(splits, counts, partial(_refit_labels, k), always_labeled=True)
            mislabeled += run_checks(splits, {2000: 5}, mislabel_rows, always_labeled=True)
        record_alarms(targets, f"no drift, {name}, k-means refitted", refitted, maximum=5)
        record_alarms(targets, f"wrong labels, {name}", mislabeled, minimum=75)


def measure_noise(targets: Targets) -> None:
    checks = []
    for k in (5, 100, 1000):
        split = Split.from_population("embeddings", k, max(5000, 20 * k), seed=0)
        monitor = cv.DriftMonitor(*split.baseline, metric="cosine")
        for n_rows, index in itertools.product((50, 500, 5000), range(4)):
            X, labels = split.draw_batch(n_rows)
            X += 0.1 * split.rng.standard_normal(X.shape, X.dtype)
            checks.append(monitor.check(X, labels if index % 2 else None))
    record_alarms(targets, "noise of 0.1 under cosine", checks, minimum=100)


def is_identified(check: cv.DriftCheck, segment: Container[int] = range(0, 5000, 20)) -> bool:
    """Return whether at least three of the first five example rows are in `segment`."""
    return sum(index in segment for index in check.far_examples[:5]) >= 3


def measure_distant_segments(targets: Targets) -> None:
    for name, k in itertools.product(POPULATIONS, (5, 100, 1000)):
        splits = iterate_splits(name, k, max(5000, 20 * k), count=1)
        flags = list(map(is_identified, run_checks(splits, {500: 14, 5000: 6}, add_segment)))
        record_rate(targets, f"a new segment is identified, {name}, k = {k}", flags, minimum=95)


def measure_new_topics(targets: Targets) -> None:
    """Some sections, such as "utils", are not topics, so the detection rates have no target."""
    identified, alarmed, decreased = defaultdict(list), defaultdict(list), []
    for (seed, section), k in itertools.product(enumerate(SECTIONS, 100), (5, 30, 300)):
        split, topic = hold_out_section(section, k, seed)
        monitor = cv.DriftMonitor(*split.baseline, metric=METRICS[seed % 2])
        for n_rows in (500, 500, 500, 3000, 3000):
            X, segment = split.draw_batch(n_rows)[0], split.rng.permutation(n_rows)[: n_rows // 20]
            X[segment] = split.rng.choice(topic, len(segment), replace=False)
            check = monitor.check(X)
            alarmed[n_rows].append(check)
            for group in (f"{n_rows} rows", f"k = {k}", section):
                identified[group].append(is_identified(check, segment))
        rng = np.random.default_rng([seed, k])
        for n_rows in (100, 400):
            old, new = split.draw_batch(n_rows)[0], rng.choice(topic, n_rows, replace=False)
            counts = (n_rows * np.array([0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1])).astype(int)
            statuses = [monitor.check(np.vstack([new[:n], old[n:]])).status for n in counts]
            decreased.append(statuses != sorted(statuses, key=["ok", "warning", "critical"].index))
    for group, flags in identified.items():
        record_rate(targets, f"a held-out section is identified, {group}", flags)
    for n_rows, checks in alarmed.items():
        record_alarms(targets, f"a held-out section alarms, {n_rows} rows", checks)
    record_rate(targets, "the status decreases as a section grows", decreased, maximum=2)


def score_held_out_classes(X: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return our AUC, the nearest centroid's, and the fraction of known rows above 0.95.

    Each fifth of the classes is held out in turn, and 75% of the other rows are the baseline.
    """
    rng, results = np.random.default_rng(0), []
    for held_out in filter(len, np.array_split(rng.permutation(np.unique(classes)), 5)):
        is_novel = np.isin(classes, held_out)
        is_baseline = ~is_novel & (rng.random(len(X)) < 0.75)
        rows, labels, queries = X[is_baseline], classes[is_baseline], X[~is_baseline]
        scores, truth = (
            cv.DriftMonitor(rows, labels).novelty_scores(queries),
            is_novel[~is_baseline],
        )
        centroids = np.array([rows[labels == label].mean(axis=0) for label in np.unique(labels)])
        distances = pairwise_distances_argmin_min(queries, centroids)[1]
        aucs = roc_auc_score(truth, scores), roc_auc_score(truth, distances)
        results.append([*aucs, np.mean(scores[~truth] > 0.95)])
    return np.mean(results, axis=0)


def measure_novelty(targets: Targets) -> None:
    def record_scores(name: str, scores: np.ndarray, minimum: float) -> None:
        detail = f"nearest centroid: {scores[1]:.3f}"
        targets.record(f"novelty AUC, {name}", scores[0], "", minimum=minimum, detail=detail)
        targets.record(f"known rows above 0.95, {name}", 100 * scores[2], "%", minimum=3, maximum=7)

    X, sections = load_embeddings()["X"], load_embeddings()["section"]
    indices = np.random.default_rng(0).choice(
        np.flatnonzero(np.isin(sections, SECTIONS)), 6000, False
    )
    scores = score_held_out_classes(X[indices], sections[indices])
    record_scores("Debian sections", scores, scores[1])
    if LABELED_SETS_PATH.exists():
        sets, results = np.load(LABELED_SETS_PATH), []
        for name in (key.removesuffix(".X") for key in sets if key.endswith(".X")):
            results.append(
                score_held_out_classes(sets[f"{name}.X"].astype("f4"), sets[f"{name}.y"])
            )
            record_scores(name, results[-1], results[-1][1])
        record_scores("mean of the labeled sets", np.mean(results, axis=0), 0.88)


def measure_many_clusters(targets: Targets) -> None:
    k = 20_000
    X, labels = make_blobs(10 * k, 8, k)

    def run_monitor() -> np.ndarray:
        times = [time.process_time()]
        monitor = cv.DriftMonitor(X[::2], labels[::2], memory_limit="50MB")
        for batch_labels in (k - labels[1::2], None):
            times.append(time.process_time())
            monitor.check(X[1::2], batch_labels)
        return np.diff([*times, time.process_time()])

    for name, seconds in zip(("baseline", "check", "unlabeled check"), run_monitor(), strict=True):
        targets.record(f"{name}, 100,000 x 8, k = 20,000", seconds, " CPU s", maximum=10)
    tracemalloc.start()
    run_monitor()
    targets.record("their peak memory", tracemalloc.get_traced_memory()[1] / 1e6, " MB", maximum=50)
    tracemalloc.stop()


def compare_with_evidently(name: str, n_rows: int, targets: Targets) -> None:
    """Evidently's tests get the threshold at which 1% of the same drift-free batches alarm."""
    import pandas as pd
    from evidently.legacy.metrics.data_drift import embedding_drift_methods as methods

    peers = {"classifier": methods.model(), "mean distance": methods.distance()}
    split = Split.from_population(name, 20, 5000, seed=0, is_fitted=True)
    reference, monitor = split.baseline[0], cv.DriftMonitor(*split.baseline)
    scores, seconds = defaultdict(list), defaultdict(float)
    for drift, draw_batch in {"none": Split.draw_batch, **DRIFTS}.items():
        for _ in range(100 if drift == "none" else 10):
            X, start = draw_batch(split, n_rows)[0], time.process_time()
            scores["ours", drift].append(monitor.check(X).status != "ok")
            seconds["ours"] += time.process_time() - start
            for peer, run_test in peers.items():
                frames, start = (pd.DataFrame(X), pd.DataFrame(reference)), time.process_time()
                scores[peer, drift].append(run_test(*frames)[0])
                seconds[peer] += time.process_time() - start
    case = f"{name}, {n_rows} rows"
    record_rate(targets, f"{case}: our false alarms", scores["ours", "none"], maximum=1)
    our_rates = np.array([np.mean(scores["ours", drift]) for drift in DRIFTS])
    for peer in peers:
        threshold = np.quantile(scores[peer, "none"], 0.99)
        peer_rates = np.array(
            [np.mean(np.array(scores[peer, drift]) > threshold) for drift in DRIFTS]
        )
        rates = zip(DRIFTS, our_rates, peer_rates, strict=True)
        worse = [f"{drift} ({a:.0%} to {b:.0%})" for drift, a, b in rates if a < b]
        detail = f"{our_rates.mean():.0%} to {peer_rates.mean():.0%}"
        detail += f"; worse on: {'; '.join(worse) or 'none'}"
        gain = 100 * (our_rates.mean() - peer_rates.mean())
        targets.record(f"{case}: detection over {peer}", gain, " points", minimum=0, detail=detail)
        # A distance of means needs resampling to be a test, and that is not timed here.
        speedup, minimum = seconds[peer] / seconds["ours"], 2 if peer == "classifier" else None
        targets.record(f"{case}: speed over {peer}", speedup, "x", minimum=minimum)


BENCHMARKS = {
    "no drift": measure_false_alarms,
    "fitted baseline": measure_fitted_baselines,
    "mixtures": measure_mixtures,
    "duplicates": measure_duplicates,
    "labels": measure_labels,
    "noise": measure_noise,
    "distant segment": measure_distant_segments,
    "new topic": measure_new_topics,
    "novelty": measure_novelty,
    "many clusters": measure_many_clusters,
    **{
        f"peer, {name}, {n_rows} rows": partial(compare_with_evidently, name, n_rows)
        for name, n_rows in itertools.product(POPULATIONS, (50, 500, 5000))
    },
}
