"""Each figure of a check has one definition, by which it can be recomputed from the batch."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import davies_bouldin_score

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from tests.workflows.drift.test_drift import make_sampler

CENTERS = 12 * np.eye(4, 6)


def draw_table(n_rows, seed, shares=(0.25,) * 4):
    rng = np.random.default_rng(seed)
    labels = rng.choice(4, n_rows, p=shares)
    return pd.DataFrame(CENTERS[labels] + rng.normal(size=(n_rows, 6)), columns=[*"abcdef"]), labels


def find_reason(check, text):
    (reason,) = (reason for reason in check.reasons if text in reason)
    return reason


BASELINE, LABELS = draw_table(4000, seed=0)


@pytest.fixture(scope="module")
def monitor():
    return cv.DriftMonitor(BASELINE, LABELS)


def test_cluster_figures_match_their_formulas(monitor):
    batch, labels = draw_table(2000, seed=1, shares=(0.45, 0.25, 0.25, 0.05))
    batch[:] = CENTERS[labels] + 1.5 * (batch - CENTERS[labels])
    batch.e += np.array([0, 1.5, 3, 0])[labels]
    check = monitor.check(batch, np.where(np.arange(2000) % 10, labels, -1))
    assert check.noise_change == 0.1 and "from 0.0% to 10.0%" in find_reason(check, "noise")
    check = monitor.check(batch, labels)

    scores = davies_bouldin_score(batch, labels), davies_bouldin_score(BASELINE, LABELS)
    assert (check.davies_bouldin, check.ratio) == pytest.approx((scores[0], scores[0] / scores[1]))
    assert f"{check.ratio:.2f} times" in find_reason(check, "Davies-Bouldin")

    m, n = np.bincount(LABELS), np.bincount(labels)
    p, q = m / m.sum(), n / n.sum()
    bias = np.sqrt(2 / np.pi * p * (1 - p) * (1 / m.sum() + 1 / n.sum())).sum()
    assert check.share_change == pytest.approx(np.sqrt(np.abs(q - p).sum() ** 2 - bias**2) / 2)
    shares = f"3 ({p[3]:.1%} to {q[3]:.1%})", f"0 ({p[0]:.1%} to {q[0]:.1%})"
    assert set(re.findall(r"\d \(.*?\)", find_reason(check, "shares changed"))) == set(shares)
    assert f"changed by {check.share_change:.1%}" in find_reason(check, "shares changed")

    before, after = BASELINE.groupby(LABELS), batch.groupby(labels)
    variances = [groups.var(ddof=0).sum(axis=1).to_numpy() for groups in (before, after)]
    squares = ((after.mean() - before.mean()) ** 2).sum(axis=1).to_numpy()
    squares = (squares - np.maximum(*variances) * (1 / m + 1 / n)) / variances[0]
    assert check.movement == pytest.approx(np.sqrt(q @ squares))
    movements = np.sqrt(squares.clip(0))
    assert find_reason(check, "centroids moved") == (
        f"The centroids moved by {check.movement:.2f} of their radius or spacing: cluster 2 by "
        f"{movements[2]:.2f} (e up), 1 by {movements[1]:.2f} (e up)."
    )
    assert [row["cluster"] for row in check.clusters] == ["2", "1", "3", "0"]
    for row in check.clusters:
        i = int(row["cluster"])
        actual = row["share_before"], row["share_after"], row["movement"]
        assert actual == pytest.approx((p[i], q[i], movements[i]))
        assert row["direction"] == ("e up" if i in (1, 2) else "")


@pytest.mark.parametrize("n_rows", [2000, 9000])
def test_row_figures_match_the_batch_and_name_only_changed_features(monitor, n_rows):
    batch = draw_table(n_rows, seed=1)[0]
    batch.e -= 0.6
    batch.loc[::10, "f"] += 20
    check, tolerance = monitor.check(batch), 0.002 if n_rows <= 3000 else 0.02
    assert ("sample of 3,000 rows" in str(check.notes)) == (n_rows > 3000)

    centroids = BASELINE.groupby(LABELS).mean()
    old, new = (cdist(rows, centroids).min(axis=1) for rows in (BASELINE, batch))
    assert check.far_share == pytest.approx(np.mean(new > np.quantile(old, 0.99)), abs=tolerance)
    reason = find_reason(check, "far from every cluster")
    assert reason.startswith(f"{check.far_share:.1%} of the rows") and "have f high. " in reason

    levels = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    edges = BASELINE.quantile(levels)
    changes = pd.DataFrame([((batch < edges.loc[p]).mean() - p).abs() for p in levels]).max()
    assert check.feature_change == pytest.approx(changes.max(), abs=tolerance)
    assert [row["feature"] for row in check.features] == ["e", "f"][: len(check.features)]
    for row in check.features:
        name = row["feature"]
        means = BASELINE[name].mean(), batch[name].mean()
        assert (row["mean_before"], row["mean_after"]) == pytest.approx(means)
        assert row["change"] == pytest.approx(changes[name], abs=tolerance)
    expected = f"Features changed: e down (mean {BASELINE.e.mean():.4g} to {batch.e.mean():.4g})."
    assert expected in check.reasons


def test_feature_means_under_cosine_are_of_normalized_rows_and_say_so():
    batch = draw_table(2000, seed=1)[0].eval("e = e + 3")
    check = cv.DriftMonitor(BASELINE, LABELS, metric="cosine").check(batch)
    expected = np.mean(batch.e / np.linalg.norm(batch, axis=1))
    assert check.features[0]["mean_after"] == pytest.approx(expected)
    assert "normalized rows" in check.notes[0]


def test_mean_shift_matches_its_formula():
    draw = make_sampler(d=40, k=2, spread=0.05)
    (X, labels), batch = draw(), draw()[0] + 0.1
    reason = find_reason(cv.DriftMonitor(X, labels).check(batch), "means shifted")
    old, new = (rows.clip(*np.quantile(X, [0.05, 0.95], axis=0)) for rows in (X, batch))
    z_scores = (new.mean(axis=0) - old.mean(axis=0)) / old.std(axis=0)
    assert f"by {np.sqrt(np.mean(z_scores**2) - 2 / 3000):.2f} standard" in reason


def test_projection_does_not_name_unchanged_features():
    batch = draw_table(2000, seed=1)[0]
    check = cv.DriftMonitor(BASELINE, LABELS, pca=2).check(batch.assign(a=batch.a + 3))
    assert {row["direction"] for row in check.clusters} <= {"a up", ""} and check.clusters


def test_refit_says_which_partition_a_second_ratio_is_of(monitor):
    batch, labels = draw_table(2000, seed=1)
    batch[:] = CENTERS[labels] + 1.8 * (batch - CENTERS[labels])
    check = monitor.check(batch, KMeans(7, n_init=1, random_state=0).fit_predict(batch))
    expected = f"By nearest baseline centroid: Davies-Bouldin is {monitor.check(batch).ratio:.2f}"
    assert find_reason(check, "Davies-Bouldin").startswith(expected)


@pytest.mark.parametrize(
    ("names", "is_listed"),
    [
        (None, False),
        ([f"emb_{i}" for i in range(40)], False),
        ([f"PC{i + 1:02}" for i in range(40)], False),
        ([f"ENSG{7 * i:05}" for i in range(40)], True),
    ],
)
def test_dimensions_of_an_embedding_are_not_listed(names, is_listed):
    draw = make_sampler(d=40)
    (X, labels), batch = draw(1000), draw(1000)[0]
    batch[:, 7] += 5
    batch[::20, 9] += 50
    X, batch = (rows if names is None else pd.DataFrame(rows, columns=names) for rows in (X, batch))
    check = cv.DriftMonitor(X, labels).check(batch)
    assert bool(check.features) == is_listed
    assert bool(re.search(r"\d (up|down|high|low)\b", check.to_html())) == is_listed
    assert ("The distribution changed in 1 of 40 features." in check.reasons) != is_listed


def test_verdict_says_when_the_drift_began(tmp_path, monkeypatch, capsys):
    monitor, batch = cv.DriftMonitor(BASELINE, LABELS), draw_table(1000, seed=1)[0]
    pages = []
    for shift in (0, 0.6, 0, 0.6, 0.6, 3, 3):
        monitor.check(batch.assign(e=batch.e + shift))
        pages.append(re.sub(r" \([-\d]{10}\)", "", monitor.to_html()))
    assert "since check" not in pages[2] and "Warning since check 4. This" in pages[4]
    assert "Critical since check 6. The drift began at check 4." in pages[6]
    monkeypatch.chdir(tmp_path)
    monitor.save("m")
    batch.assign(e=batch.e + 3).to_csv("batch.csv", index=False)
    assert main(["monitor", "m", "batch.csv"]) == 5
    assert "Critical since check 6" in capsys.readouterr().out


def test_help_gives_each_threshold_its_meaning_and_default(capsys):
    with pytest.raises(SystemExit):
        main(["monitor", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    for name, value in vars(cv.Thresholds()).items():
        flag, status = name.replace("_", "-"), name.rpartition("_")[2]
        assert re.search(rf"--{flag} X {status} if [^(]+ reaches X \(default {value}\)", text)
