"""Labeled sets for the `ranking` and `selection` benchmarks, and their command line."""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn import datasets
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize, scale

from bench.data import SHIPPED_EMBEDDINGS_PATH
from bench.harness import Targets

type Clusters = list[np.ndarray]  # the rows of each cluster
type Benchmark = Callable[[Targets, Path | None], None]


class LabeledSet(NamedTuple):
    X: np.ndarray
    truth: np.ndarray  # -1 for noise
    candidates: Sequence[np.ndarray] = ()


def run_benchmarks(description: str, benchmarks: Sequence[Benchmark], arguments: list[str]) -> int:
    """Parse `[PATTERN] [--data DIRECTORY]`, run those benchmarks, and return the exit code."""
    by_name = {function.__name__.removeprefix("measure_"): function for function in benchmarks}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "pattern", nargs="?", default="", help=f"selects among {', '.join(by_name)}"
    )
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="holds the .npz files")
    parsed = parser.parse_args(arguments)
    selected = [function for name, function in by_name.items() if re.search(parsed.pattern, name)]
    if not selected:
        parser.error(f"{parsed.pattern!r} matches none of {', '.join(by_name)}.")
    targets = Targets()
    for function in selected:
        function(targets, parsed.data)
    return int(targets.n_misses > 0)


def load_sets(directory: Path | None, file_name: str) -> Iterator[LabeledSet]:
    """Yield the sets in an .npz file, or none if no `directory` is given."""
    arrays = np.load(directory / file_name) if directory else {}
    for name in (key.removesuffix(".X") for key in arrays if key.endswith(".X")):
        X, candidates = arrays[f"{name}.X"], arrays.get(f"{name}.candidates", ())
        X = X if X.dtype.kind == "f" else X.astype(np.float32)
        yield LabeledSet(X, arrays[f"{name}.y"].astype(int), [c.astype(int) for c in candidates])


def compute_ari(truth: np.ndarray, labels: np.ndarray) -> float:
    """Return the ARI on the rows that have a true class. Each noise row is a singleton cluster."""
    labels = np.where(labels < 0, -1 - np.arange(len(labels)), labels)
    return adjusted_rand_score(truth[truth >= 0], labels[truth >= 0])


def stack_clusters(clusters: Clusters) -> LabeledSet:
    truth = np.arange(len(clusters)).repeat([len(rows) for rows in clusters])
    return LabeledSet(np.vstack(clusters), truth)


def draw_centers(rng: np.random.Generator, k: int, d: int, min_distance: float) -> np.ndarray:
    """Return k points whose nearest-neighbor distances are 1 to 1.5 times `min_distance`."""
    centers = np.zeros((1, d))
    while len(centers) < k:
        step = normalize(rng.normal(size=(1, d))) * min_distance * rng.uniform(1, 1.5)
        point = rng.choice(centers) + step
        if np.linalg.norm(centers - point, axis=1).min() >= min_distance:
            centers = np.vstack([centers, point])
    return centers


def make_separated(rng: np.random.Generator, n: int) -> Clusters:
    k, d = rng.integers(3, 12), rng.integers(2, 4)
    return [c + rng.normal(size=(n // k, d)) for c in draw_centers(rng, k, d, rng.uniform(6, 10))]


def make_overlapping(rng: np.random.Generator, n: int) -> Clusters:
    k = rng.integers(2, 25)
    return [c + rng.normal(size=(n // k, 2)) for c in draw_centers(rng, k, 2, rng.uniform(3, 5))]


def make_unequal(rng: np.random.Generator, n: int) -> Clusters:
    k = rng.integers(3, 8)
    sizes = 20 + (n * rng.dirichlet(np.ones(k))).astype(int)
    return [
        center + rng.normal(size=(size, 2)) * rng.uniform(0.3, 1.5)
        for center, size in zip(draw_centers(rng, k, 2, 6), sizes, strict=True)
    ]


def make_elongated(rng: np.random.Generator, n: int) -> Clusters:
    k = rng.integers(2, 7)
    shape = [rng.uniform(3, 10), 1]
    return [rng.normal(size=(n // k, 2)) * shape + [rng.normal() * 4, 7 * i] for i in range(k)]


def make_high_dimensional(rng: np.random.Generator, n: int) -> Clusters:
    k, d = rng.integers(3, 12), rng.choice([8, 32, 128])
    return [c + rng.standard_t(6, (n // k, d)) for c in draw_centers(rng, k, d, rng.uniform(5, 9))]


def sample_curve(
    rng: np.random.Generator, radii: np.ndarray, angles: np.ndarray, noise: float
) -> np.ndarray:
    points = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])
    return points + noise * rng.normal(size=points.shape)


def make_rings(rng: np.random.Generator, n: int) -> Clusters:
    k, noise = rng.integers(2, 5), rng.uniform(0.03, 0.12)
    angles = rng.uniform(0, 2 * np.pi, (k, n // k))
    return [sample_curve(rng, np.full(n // k, i + 0.4), angles[i], noise) for i in range(k)]


def make_spirals(rng: np.random.Generator, n: int) -> Clusters:
    k, noise = rng.integers(2, 4), rng.uniform(0.05, 0.2)
    angles = np.sqrt(np.linspace(4, 70, n // k))
    return [sample_curve(rng, angles, angles + 2 * np.pi * i / k, noise) for i in range(k)]


def make_moons(rng: np.random.Generator, n: int) -> Clusters:
    sizes = (n // 2, int(n * rng.uniform(0.15, 0.5)))
    X, y = datasets.make_moons(sizes, noise=rng.uniform(0.04, 0.11), random_state=rng.integers(99))
    return [X[y == 0], X[y == 1]]


def make_mixed(rng: np.random.Generator, n: int) -> Clusters:
    """Return arcs, bars and blobs."""
    k = rng.integers(4, 9)
    size, clusters = n // k, []
    for center in draw_centers(rng, k, 2, 2.7):
        arc = sample_curve(rng, np.ones(size), rng.uniform(0, 4, size) + rng.uniform(0, 6), 0.06)
        bar = rng.uniform(-1, 1, (size, 2)) * rng.permutation([1.1, 0.25])
        clusters.append(center + rng.choice([arc, bar, rng.normal(0, 0.3, (size, 2))]))
    return clusters


FAMILIES: list[Callable[[np.random.Generator, int], Clusters]] = [
    *(make_separated, make_overlapping, make_unequal, make_elongated, make_high_dimensional),
    *(make_rings, make_spirals, make_moons, make_mixed),
]


def generate_sets(seeds: range) -> Iterator[LabeledSet]:
    """Yield a set of each family for each seed. Every third seed adds 6% of uniform noise."""
    for seed in seeds:
        for number, family in enumerate(FAMILIES):
            rng = np.random.default_rng([seed, number])
            X, truth, _ = stack_clusters(family(rng, int(rng.integers(400, 1500))))
            if seed % 3 == 2:
                noise = rng.uniform(X.min(axis=0), X.max(axis=0), (len(X) // 16, X.shape[1]))
                X, truth = np.vstack([X, noise]), np.append(truth, np.full(len(noise), -1))
            yield LabeledSet(X, truth)


def load_scikit_learn_sets() -> Iterator[LabeledSet]:
    """Yield the digits, their two halves, and the standardized wines."""
    X, y = datasets.load_digits(return_X_y=True)
    yield from (
        LabeledSet(X, y),
        LabeledSet(X[y < 5], y[y < 5]),
        LabeledSet(X[y > 4], y[y > 4] - 5),
    )
    X, y = datasets.load_wine(return_X_y=True)
    yield LabeledSet(scale(X), y)


def load_debian_sets() -> Iterator[LabeledSet]:
    """Yield the example embeddings with their Debian sections, and four subsets of the sections."""
    example = np.load(SHIPPED_EMBEDDINGS_PATH)
    X = normalize(example["X"].astype(np.float64))
    y = np.unique(example["section"], return_inverse=True)[1]
    yield LabeledSet(X, y)
    for seed, count in enumerate((3, 4, 5, 6)):
        mask = np.isin(y, np.random.default_rng(seed).choice(y.max() + 1, count, replace=False))
        yield LabeledSet(X[mask], np.unique(y[mask], return_inverse=True)[1])
