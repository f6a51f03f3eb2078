"""Novelty scores, predictions that use them, and row ids in a check."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from tests.workflows.drift.test_drift import make_sampler

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"d": 2, "spread": 6}, {}),
        ({"d": 200, "k": 60, "spread": 0.5}, {}),
        ({"d": 200, "k": 60, "spread": 0.5}, {"metric": "cosine"}),
        ({"d": 600, "k": 60, "spread": 0.5}, {}),  # too few rows for the covariance
        ({"tails": 3}, {"scale": "robust", "pca": 5}),
        ({"noise": 0.3}, {"metric": "manhattan"}),
    ],
)
def test_scores_of_known_rows_are_uniform(shape, options):
    draw = make_sampler(**shape)
    scores = cv.DriftMonitor(*draw(1000), **options).novelty_scores(draw(2000)[0])
    assert np.mean(scores > 0.95) == pytest.approx(0.05, abs=0.025)
    assert np.mean(scores > 0.5) == pytest.approx(0.5, abs=0.06)


def test_scores_stay_uniform_if_baseline_rows_are_duplicated():
    draw = make_sampler(d=100, k=20, spread=0.5)
    X, labels = draw(600)
    scores = cv.DriftMonitor(X.repeat(3, axis=0), labels.repeat(3)).novelty_scores(draw(2000)[0])
    assert np.mean(scores > 0.95) == pytest.approx(0.05, abs=0.025)


def test_scores_match_a_refit_without_each_baseline_row():
    draw = make_sampler(d=5, k=4)
    (X, labels), queries = draw(200), 1.2 * draw(300)[0]

    def compute_squares(rows, codes, points):
        centroids = np.array([rows[codes == code].mean(axis=0) for code in range(4)])
        within = np.cov((rows - centroids[codes]).T, bias=True)
        ridge = 0.2 * np.diag(within.diagonal())
        total = np.cov(rows.T, bias=True) + ridge
        nearest = cdist(points, centroids, "mahalanobis", VI=np.linalg.inv(within + ridge))
        overall = cdist(points, [rows.mean(axis=0)], "mahalanobis", VI=np.linalg.inv(total))
        return np.array([nearest.min(axis=1) ** 2, nearest.min(axis=1) ** 2 - overall[:, 0] ** 2])

    held_out = np.hstack(
        [compute_squares(X[mask], labels[mask], X[~mask]) for mask in ~np.eye(200, dtype=bool)]
    )
    weights = 1 / np.ptp(np.quantile(held_out, [0.25, 0.75], axis=1), axis=0)
    distances = weights @ compute_squares(X, labels, queries)
    expected = np.mean(weights @ held_out < distances[:, None], axis=1)
    assert cv.DriftMonitor(X, labels).novelty_scores(queries) == pytest.approx(expected, abs=0.03)


def test_held_out_sections_rank_higher_than_by_centroid_distance():
    data = np.load(ROOT / "examples" / "debian_packages.npz")
    X, sections = data["X"].astype(np.float32), data["section"]
    is_novel = np.isin(sections, np.unique(sections)[::5])
    is_baseline = ~is_novel & (np.arange(len(X)) % 4 > 0)
    rows, labels, queries = X[is_baseline], sections[is_baseline], X[~is_baseline]
    centroids = [rows[labels == label].mean(axis=0) for label in np.unique(labels)]
    actual, by_centroid = (
        roc_auc_score(is_novel[~is_baseline], scores)
        for scores in (
            cv.DriftMonitor(rows, labels).novelty_scores(queries),
            cdist(queries, centroids).min(axis=1),
        )
    )
    assert actual > max(by_centroid, 0.85)


def test_outliers_are_novel_beside_tight_clusters_and_in_constant_features():
    rng, labels = np.random.default_rng(0), np.arange(2000) % 5
    centers, radii = 40 * np.eye(5, 7), np.array([0.5, 0.5, 0.5, 0.5, 4])
    X = centers[labels] + radii[labels, None] * rng.normal(size=(2000, 7))
    X[:, 6] = 0.1
    monitor, typical = cv.DriftMonitor(X, labels), np.append(centers[0, :6], 0.1)
    scores = monitor.novelty_scores([typical, *(typical + 4 * np.eye(7)[5:])])
    assert scores[0] < 0.1 and scores[1:].min() > 0.99
    assert np.mean(monitor.novelty_scores(X[labels == 4]) > 0.95) < 0.3


@pytest.mark.parametrize("factor", [1e-100, 1e100])
def test_scores_are_independent_of_units(factor):
    draw = make_sampler(d=4)
    (X, labels), queries = draw(500), draw(200)[0]
    units = factor * np.array([1, 1e3, 1e-3, 1])
    actual = cv.DriftMonitor(X * units, labels).novelty_scores(queries * units)
    assert actual == pytest.approx(cv.DriftMonitor(X, labels).novelty_scores(queries), abs=0.005)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_scores_agree_across_backends_containers_and_a_save(metric, backend_name, tmp_path):
    draw = make_sampler(d=6)
    monitor, queries = cv.DriftMonitor(*draw(400), metric=metric), 1.2 * draw(100)[0]
    monitor.save(tmp_path / "m")
    loaded = cv.DriftMonitor.load(tmp_path / "m", backend=backend_name)
    for rows in (queries, csr_array(queries)):
        assert np.array_equal(loaded.novelty_scores(rows), monitor.novelty_scores(queries))


def test_dask_input_gives_lazy_scores_and_labels():
    da, draw = pytest.importorskip("dask.array"), make_sampler(d=6)
    monitor, queries = cv.DriftMonitor(*draw(400)), 1.2 * draw(100)[0]
    for method in (monitor.novelty_scores, lambda X: monitor.predict(X, max_novelty=0.9)):
        assert np.array_equal(method(da.from_array(queries, (30, 6))).compute(), method(queries))


def test_invalid_rows_are_rejected():
    monitor = cv.DriftMonitor(*make_sampler(d=3)(300), metric="cosine")
    for row, message in (([1, np.nan, 1], "NaN"), ([0, 0, 0], "all zeros"), ([1, 2], "2 features")):
        with pytest.raises(ValueError, match=message):
            monitor.novelty_scores([row])


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        (np.array([3, 7], np.uint8), {}, [3, 7, -1]),
        (np.array(["a", "b"]), {}, ["a", "b", "-1"]),
        (np.array(["a", "b"]), {"noise": "unknown"}, ["a", "b", "unknown"]),
        (np.array([3, 7]), {"noise": "unknown"}, [3, 7, "unknown"]),
    ],
)
def test_predict_labels_novel_rows_as_noise(names, options, expected, backend_name):
    codes = np.arange(400) % 2
    X = np.random.default_rng(0).normal(size=(400, 2)) + 10 * codes[:, None]
    monitor = cv.DriftMonitor(X, names[codes], backend=backend_name, **options)
    assert monitor.predict([[0, 0], [10, 10], [30, 0]], max_novelty=0.99).tolist() == expected
    check = monitor.check(X, monitor.predict(X, max_novelty=0.7))
    assert check.noise_change == np.mean(monitor.novelty_scores(X) > 0.7)


def test_max_novelty_is_validated():
    X, labels = make_sampler()(300)
    with pytest.raises(ValueError, match="max_novelty=95 must be a number between 0 and 1"):
        cv.DriftMonitor(X, labels).predict(X, max_novelty=95)
    with pytest.raises(ValueError, match="needs a noise label"):
        cv.DriftMonitor(X, labels, noise=None).predict(X, max_novelty=0.9)


@pytest.mark.parametrize("name", ["v1", "v2", "v2_features"])
def test_older_files_ask_for_a_new_baseline(name, tmp_path):
    path = shutil.copy(ROOT / "tests" / "fixtures" / f"monitor_{name}.sqlite", tmp_path)
    cv.DriftMonitor.load(path).save(path)
    monitor, X = cv.DriftMonitor.load(path), np.ones((3, 33 if "features" in name else 2))
    assert len(monitor.predict(X)) == 3
    for method in (monitor.novelty_scores, lambda X: monitor.predict(X, max_novelty=0.9)):
        with pytest.raises(ValueError, match=r"earlier release.*make a new baseline"):
            method(X)


def test_file_size_does_not_grow_with_the_rows(tmp_path):
    draw = make_sampler(d=40)
    for n_rows in (4000, 12_000):
        cv.DriftMonitor(*draw(n_rows)).save(tmp_path / str(n_rows))
    small, large = ((tmp_path / name).stat().st_size for name in ("4000", "12000"))
    assert large - small < 8000 * 8  # one 4-byte duplicate count per sampled row, and no features


def make_keyed_batch():
    draw = make_sampler(d=4, spread=6)
    (X, labels), batch = draw(1000), draw(1000)[0]
    batch[::20, 2] += 50
    table = pd.DataFrame(batch, columns=list("abcd")).assign(key=[f"u{i}@x" for i in range(1000)])
    return cv.DriftMonitor(pd.DataFrame(X, columns=list("abcd")), labels), table


@pytest.mark.parametrize("sample_size", [None, 600])
def test_check_reports_the_ids_of_its_examples(sample_size):
    monitor, table = make_keyed_batch()
    features = table.drop(columns="key")
    for X, ids in ((table, "key"), (features, table.key), (features, list(table.key))):
        check = monitor.check(X, ids=ids, sample_size=sample_size)
        assert len(check.far_examples) == 10 and not np.mod(check.far_examples, 20).any()
        assert check.example_ids == tuple(f"u{i}@x" for i in check.far_examples)
        assert f"rows {check.far_examples[0]}," in str(check) and check.example_ids[0] in str(check)
    with pytest.raises(ValueError, match="ids"):
        monitor.check(features, ids=list(table.key[:5]))


@pytest.mark.parametrize("store_ids", [False, True])
def test_ids_are_saved_only_on_request(store_ids, tmp_path):
    monitor, table = make_keyed_batch()
    check = monitor.check(table, ids="key")
    monitor.save(tmp_path / "m", store_ids=store_ids)
    cv.DriftMonitor.load(tmp_path / "m").save(tmp_path / "copy")
    assert (check.example_ids[0].encode() in (tmp_path / "m").read_bytes()) == store_ids
    assert (cv.DriftMonitor.load(tmp_path / "copy").history == [check]) == store_ids


def test_command_writes_novelty_scores_and_noise_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monitor, table = make_keyed_batch()
    monitor.save("m")
    table.to_csv("batch.csv", index=False)
    command = "monitor m batch.csv --id-column key --novelty-out scores.csv --max-novelty 0.99"
    assert main(command.split()) == 2 and "add --labels-out" in capsys.readouterr().err
    assert main([*command.split(), "--labels-out", "labels.csv"]) in (4, 5)
    scores, labels = pd.read_csv("scores.csv"), pd.read_csv("labels.csv")
    assert scores.id.tolist() == table.key.tolist()
    assert scores.novelty.tolist() == pytest.approx(monitor.novelty_scores(table.iloc[:, :4]))
    assert (labels.cluster == -1).tolist() == (scores.novelty > 0.99).tolist()
    assert scores.novelty[::20].min() > 0.99
