"""Building a monitor from a selection, predicting and checking, in Python and by command."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.datasets import make_circles
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpu_clustval as cv
from gpu_clustval._cli.main import main

ROOT = Path(__file__).parents[3]
SEGMENTS = np.array(["students", "families", "retired"])
CENTERS = np.array([[40e3, 22, 12, 20], [45e3, 42, 6, 90], [42e3, 70, 2, 40]])


def make_customers(seed, n=1500):
    rng = np.random.default_rng(seed)
    codes = rng.integers(3, size=n)
    rows = CENTERS[codes] + rng.normal(size=(n, 4)) * [15e3, 3, 0.8, 5]
    return pd.DataFrame(rows, columns=["income", "age", "visits", "basket"]), SEGMENTS[codes]


def corrupt_table(table):
    return table.assign(age=0.0, visits=table.visits * 30, basket=table.basket / 100)


(JANUARY, SEGMENT), (FEBRUARY, LATER_SEGMENT) = make_customers(0), make_customers(1)


@pytest.mark.parametrize("options", [{}, {"pca": 3}, {"metric": "cosine"}, {"metric": "manhattan"}])
def test_monitor_from_selection_survives_save_and_load(options, tmp_path):
    selection = cv.select_k(JANUARY, [5], scale="standard", random_state=0, **options)
    cv.DriftMonitor.from_selection(selection, JANUARY, thresholds=cv.Thresholds(warning=1.2)).save(
        tmp_path / "m"
    )
    monitor, reversed_columns = cv.DriftMonitor.load(tmp_path / "m"), FEBRUARY.iloc[:, ::-1]
    assert np.mean(monitor.predict(reversed_columns) == selection.predict(FEBRUARY)) > 0.995
    assert (monitor.check(reversed_columns).status, monitor.thresholds.warning) == ("ok", 1.2)
    check = monitor.check(corrupt_table(reversed_columns))
    directions = {row["feature"]: row["direction"] for row in check.features[:3]}
    assert check.status == "critical"
    assert directions == {"age": "down", "visits": "up", "basket": "down"}


def test_scale_and_pca_match_scikit_learn(backend_name):
    pipeline = make_pipeline(StandardScaler(), PCA(2)).fit(JANUARY)
    monitor = cv.DriftMonitor(JANUARY, SEGMENT, scale="standard", pca=2, backend=backend_name)
    reference = cv.DriftMonitor(pipeline.transform(JANUARY), SEGMENT)
    moved = FEBRUARY.assign(age=FEBRUARY.age + 10)
    actual, expected = monitor.check(moved), reference.check(pipeline.transform(moved))
    assert [actual.ratio, actual.movement] == pytest.approx([expected.ratio, expected.movement])
    assert "age up" in actual.clusters[0]["direction"]
    assert monitor.predict(moved).tolist() == reference.predict(pipeline.transform(moved)).tolist()


def test_zero_vectors_are_counted_before_they_are_scaled():
    batch = FEBRUARY.copy()
    batch[::10] = 0
    check = cv.DriftMonitor(JANUARY, SEGMENT, scale="standard").check(batch)
    assert "The share of zero vectors rose from 0.0% to 10.0%." in check.reasons


def test_unscaled_dominant_feature_is_noted_and_masks_no_drift():
    monitor = cv.DriftMonitor(JANUARY, SEGMENT)
    assert "'income'" in monitor.notes[0] and "'income'" in str(monitor.check(FEBRUARY))
    assert monitor.check(corrupt_table(FEBRUARY)).status == "critical"
    assert cv.DriftMonitor(JANUARY, SEGMENT, scale="robust").notes == ()


@pytest.mark.parametrize(
    "labels", [[7, 3], ["7", "3"], [5.0, 2.0], [True, False], [(1, 2), (3, 4)]]
)
def test_predict_gives_the_callers_own_labels(labels, tmp_path):
    given = pd.Series([labels[0], labels[0], labels[1], labels[1]])
    cv.DriftMonitor([0, 1, 9, 10], given).save(tmp_path / "m")
    actual = cv.DriftMonitor.load(tmp_path / "m").predict([2, 8]).tolist()
    assert actual == labels and type(actual[0]) is type(labels[0])


def test_predict_rejects_nan_and_missing_columns():
    monitor = cv.DriftMonitor(JANUARY, SEGMENT, scale="standard")
    assert monitor.predict(FEBRUARY[:1]).tolist() == [LATER_SEGMENT[0]]
    with pytest.raises(ValueError, match="NaN"):
        monitor.predict(FEBRUARY.assign(age=np.nan))
    with pytest.raises(ValueError, match="lacks the column 'age'"):
        monitor.predict(FEBRUARY.drop(columns="age"))


def test_sample_is_aligned_and_its_examples_are_rows_of_the_batch():
    batch = FEBRUARY.copy()
    batch.loc[1400:, "basket"] += 500
    monitor = cv.DriftMonitor(JANUARY, SEGMENT, scale="standard")
    check = monitor.check(batch.iloc[:, ::-1], sample_size=700, random_state=0)
    assert check.n_rows == 700 and min(check.far_examples) >= 1400


@pytest.mark.parametrize("n_features", [40, 10_000])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_sparse_rows_are_predicted_and_checked(n_features, metric):
    rng, labels = np.random.default_rng(0), np.arange(600) % 3

    def draw_documents(offset):
        columns = offset + 8 * labels[:, None] + rng.integers(8, size=(600, 4))
        cells = np.arange(600).repeat(4), columns.ravel()
        return csr_array((np.ones(2400), cells), (600, n_features))

    monitor = cv.DriftMonitor(draw_documents(0), labels, metric=metric)
    assert monitor.predict(draw_documents(0)).tolist() == labels.tolist()
    assert [monitor.check(draw_documents(offset)).status for offset in (0, 12)] == [
        "ok",
        "critical",
    ]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples" / "config.yaml", tmp_path)
    names = {"customer": [f"c{i}" for i in range(1500)], "town": "Ely"}
    JANUARY.assign(segment=SEGMENT, **names).to_csv("january.csv", index=False)
    FEBRUARY.assign(**names).iloc[:, ::-1].to_csv("february.csv", index=False)

    def run(line):
        return main(line.split()), *capsys.readouterr()

    return run


INIT = "monitor m january.csv --init --labels-column segment --id-column customer --exclude town"


def test_command_keeps_its_transform_and_column_flags(run):
    assert "standard scaling" in run(f"{INIT} --config config.yaml")[1]
    assert run("monitor m february.csv --labels-out out.csv")[0] == 0
    written = pd.read_csv("out.csv")
    assert written.cluster.tolist() == LATER_SEGMENT.tolist() and written.id[7] == "c7"
    batch = pd.read_csv("february.csv")
    batch.loc[1430:, "age"] += 300
    batch.to_csv("segment.csv", index=False)
    assert "The ids of the examples are c14" in run("monitor m segment.csv")[1]
    corrupt_table(FEBRUARY).to_csv("bare.csv", index=False)
    assert run("monitor m bare.csv --config config.yaml")[0] == 5
    january = pd.read_csv("january.csv")
    january.assign(segment=np.roll(SEGMENT, 1)).to_csv("mislabelled.csv", index=False)
    np.save("labels", SEGMENT)
    assert [run(f"monitor m mislabelled.csv {more}")[0] for more in ("", "labels.npy")] == [5, 0]
    batch.assign(tenure=batch.age / 3).to_csv("wider.csv", index=False)
    assert "has the column 'tenure'" in run("monitor m wider.csv")[2]
    assert run("monitor m wider.csv --exclude tenure")[0] in (4, 5)


def test_no_config_key_is_ignored(run):
    assert "for select-k, and not monitor: k_range" in run(f"{INIT} --config config.yaml")[2]
    run(f"{INIT} --overwrite")
    code, _, error = run("monitor m february.csv --config config.yaml")
    assert code == 1 and "made without scale" in error
    line = "select-k february.csv --exclude town,customer --k 2-3 --config config.yaml"
    assert "for monitor, and not select-k: thresholds" in run(line)[2]
    for text in ("scale: robust\nScale: minmax", "thresholds: {warning: 1.1,\n  warning: 1.2}"):
        Path("twice.yaml").write_text(text)
        assert "again at line 2" in run("monitor m february.csv --config twice.yaml")[2]


def test_format_1_works_beside_a_config_with_a_scale(run):
    shutil.copy(ROOT / "tests" / "fixtures" / "monitor_v1.sqlite", "old")
    np.save("x", np.tile([[0, 1], [0, -1], [10, 1], [10, -1]], (50, 1)))
    code, output, error = run("monitor old x.npy --config config.yaml --json --labels-out y.npy")
    assert (code, json.loads(output)["far_share"]) == (0, None) and "older than scale" in error
    assert np.load("y.npy")[:4].tolist() == list("aabb")


@pytest.mark.parametrize("flag", ["", "--store-ids"])
def test_ids_are_stored_only_on_request(run, flag):
    run(f"{INIT} --scale standard")
    batch = pd.read_csv("february.csv")
    batch.loc[1430:, "age"] += 300
    batch.assign(customer=batch.customer + "@example.org").to_csv("segment.csv", index=False)
    assert "@example.org" in run(f"monitor m segment.csv --html page.html {flag}")[1]
    for path in ("m", "page.html"):
        assert (b"@example.org" in Path(path).read_bytes()) == bool(flag)


@pytest.mark.parametrize("index", [pd.RangeIndex(1500), [f"c{i}" for i in range(1500)]])
def test_from_selection_rejects_reordered_rows(index):
    frame = JANUARY.set_axis(index)
    selection = cv.select_k(frame, [3], scale="standard", random_state=0)
    with pytest.raises(ValueError, match="same index values in another order"):
        cv.DriftMonitor.from_selection(selection, frame.sample(frac=1, random_state=0))
    for rows in (frame, frame.to_numpy()):
        monitor = cv.DriftMonitor.from_selection(selection, rows)
        assert np.array_equal(monitor.predict(frame), selection.labels)


@pytest.mark.parametrize("options", [{}, {"scale": "standard"}, {"metric": "cosine", "pca": 3}])
def test_sparse_columns_are_aligned_by_name(options):
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    counts = rng.poisson(0.05 + 4 * np.eye(3, 40)[labels]) + np.eye(40)[labels]
    frame = pd.DataFrame.sparse.from_spmatrix(csr_array(counts)).fillna(0).add_prefix("gene")
    frame = frame.astype(pd.SparseDtype(float, 0))
    monitor, reordered = cv.DriftMonitor(frame, labels, **options), frame.iloc[:, ::-1]
    assert np.array_equal(monitor.predict(reordered), monitor.predict(frame))
    assert monitor.check(reordered).reasons == ()


def test_predict_is_rejected_if_centroids_do_not_reproduce_the_labels(tmp_path):
    rings, labels = make_circles(1000, factor=0.4, noise=0.04, random_state=0)
    cv.DriftMonitor(rings[:500], labels[:500]).save(tmp_path / "m")
    monitor = cv.DriftMonitor.load(tmp_path / "m")
    with pytest.raises(ValueError, match=r"cannot label new rows.* gives only 5\d%"):
        monitor.predict(rings)
    assert monitor.check(rings[500:], labels[500:]).status == "ok"


def test_noise_rows_do_not_count_against_predict():
    labels = np.where(np.arange(1500) % 2, SEGMENT, "?")
    monitor = cv.DriftMonitor(JANUARY, labels, noise="?", scale="standard")
    assert np.array_equal(monitor.predict(FEBRUARY), LATER_SEGMENT)
