"""The ranking, each index's winner, the notes, and the forms that candidates take."""

import json
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import datasets, metrics
from sklearn.cluster import DBSCAN, HDBSCAN, KMeans

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from tests.indices.overall_reference import compute_reference_terms
from tests.support import make_blobs, make_irregular_clusters

X, LABELS = datasets.make_blobs(300, centers=[[0, 0], [5, 0], [0, 5]], random_state=0)
JOINED = LABELS // 2


def fit_kmeans(rows, k):
    return KMeans(k, n_init=2, random_state=0).fit_predict(rows)


def join_notes(rows, candidates, **options):
    return " ".join(cv.compare(rows, candidates, **options).notes)


def test_convex_and_non_convex_clusters_rank_first():
    rings, circles = datasets.make_circles(400, noise=0.04, factor=0.4, random_state=0)
    for rows, truth in ((X, LABELS), (rings, circles)):
        candidates = {k: fit_kmeans(rows, k) for k in (2, 3, 4, 8)}
        candidates |= {eps: DBSCAN(eps * rows.std()).fit_predict(rows) for eps in (0.05, 0.1, 0.3)}
        first = cv.compare(rows, candidates, indices="overall").ranking[0]
        assert metrics.adjusted_rand_score(truth, candidates[first]) > 0.95


def test_table_matches_reference_scores_in_rank_order():
    rows = datasets.load_digits().data[:700]
    complete, partial = fit_kmeans(rows, 10), HDBSCAN(15, copy=True).fit_predict(rows)
    candidates = {
        "none": np.full(700, -1),
        "hdbscan": partial,
        "kmeans": complete,
        "ids": range(700),
    }
    result, kept = cv.compare(rows, candidates), partial >= 0
    table = result.to_pandas()
    assert result.ranking == list(table.index) == ["kmeans", "hdbscan", "ids", "none"]
    assert set(result.best.values()) == {"kmeans"}
    assert table["coverage"].tolist() == pytest.approx([1, kept.mean(), 1, 0])
    assert table["overall"]["hdbscan"] == pytest.approx(cv.overall_score(rows, partial))
    expected = metrics.silhouette_score(rows[kept], partial[kept])
    assert (
        table["silhouette"]["hdbscan"] == pytest.approx(expected)
        and expected > table["silhouette"]["kmeans"]
    )
    charged = metrics.silhouette_score(rows, partial) * kept.mean()
    assert table["silhouette_charged"]["hdbscan"] == pytest.approx(charged)
    charged = metrics.davies_bouldin_score(rows, partial) / kept.mean()
    assert table["davies_bouldin_charged"]["hdbscan"] == pytest.approx(charged)
    assert result.ari[0, 1] == pytest.approx(metrics.adjusted_rand_score(complete, partial))
    assert table["problem"].str.contains("Number of labels").tolist() == [False, False, True, True]
    assert json.loads(result.to_json())["table"][3]["overall"] is None
    assert str(result).splitlines()[1].startswith("  Best overall: kmeans")


@pytest.mark.parametrize("fraction", [0.03, 0.2, 0.45, 0.7, 0.97])
def test_labeling_boundary_rows_as_noise_wins_no_index(fraction):
    labels = fit_kmeans(X, 3)
    values = metrics.silhouette_samples(X, labels)
    trimmed = np.where(values < np.quantile(values, fraction), -1, labels)
    result = cv.compare(X, {"a": trimmed, "complete": labels}, indices=cv.INDICES, truth=labels)
    assert result.best == dict.fromkeys(cv.INDICES, "complete") and not result.ties


def test_low_coverage_candidate_wins_no_index():
    rng = np.random.default_rng(0)
    rows = np.vstack([X, rng.normal(50, 0.01, (6, 2)), rng.normal(-50, 0.01, (6, 2))])
    few = np.repeat([-1, 0, 1], [300, 6, 6])
    candidates = {"few": few, "random": rng.integers(3, size=312)}
    result = cv.compare(rows, candidates, indices=["silhouette", "dunn", "dbcv", "inertia"])
    assert {result.best[name] for name in result.best if name != "overall"} == {"random"}
    assert "Every candidate is poor" in str(result)


def test_result_is_invariant_to_candidate_order():
    candidates = {"b": LABELS, "a": 2 - LABELS, "joined": JOINED}
    for order in permutations(candidates):
        result = cv.compare(X, {name: candidates[name] for name in order}, truth=LABELS)
        assert result.ranking == ["a", "b", "joined"] and set(result.best.values()) == {"a"}
        assert result.ties == {index: ["b"] for index in result.best}
    assert "a (tied with b)" in str(result) and "nearly the same clusters: b" in str(result)


def test_score_is_independent_of_other_candidates():
    rows, labels = make_blobs(2500, 3, 4, spread=2)
    rival = np.where(rows[:, 0] > 0, labels, -1)
    result = cv.compare(rows, {"rival": rival, "own": labels}, indices="overall")
    assert result.table["overall"][0] == pytest.approx(cv.overall_score(rows, labels), abs=1e-12)


def test_notes_are_given_only_for_weak_evidence():
    assert join_notes(X, {"true": LABELS, "joined": JOINED}) == ""
    square = np.random.default_rng(0).random((900, 2))
    cuts = {"across": square[:, 0] > 0.5, "down": square[:, 1] > 0.5}
    assert "No structure" in join_notes(square, cuts)
    assert "with different clusters" in join_notes(square, cuts)
    assert "degenerate" in join_notes(X, {"one": LABELS * 0})
    assert "One cluster holds 99.0%" in join_notes(X, {"sliver": np.arange(300) < 3})
    assert "labels 67% of the rows as noise" in join_notes(
        X, {"third": np.r_[LABELS[:100], [-1] * 200]}
    )


def test_backends_agree(backend_name):
    rows, labels = make_irregular_clusters()
    candidates = {"given": labels, "merged": np.abs(labels) // 4, "one": labels * 0}
    options = {"convention": "dataframe", "truth": labels}
    result, on_cpu = (
        cv.compare(rows, candidates, backend=name, **options) for name in (backend_name, "numpy")
    )
    pd.testing.assert_frame_equal(result.to_pandas(), on_cpu.to_pandas())
    assert result.best["adjusted_rand"] == "given" and result.ranking[-1] == "one"


def test_precomputed_distances_match_features():
    candidates = {"joined": JOINED, "true": LABELS, "some": np.where(X[:, 0] < 0, -1, LABELS)}
    result = cv.compare(metrics.pairwise_distances(X), candidates, metric="precomputed").table
    expected = cv.compare(X, candidates).table
    for column in ("overall", "silhouette_charged"):
        np.testing.assert_allclose(result[column], expected[column])


def test_noise_may_be_zero_vectors_under_cosine():
    rows, labels = np.vstack([X + 1, np.zeros((2, 2))]), np.r_[LABELS, -1, -1]
    result = cv.compare(rows, {"a": labels}, metric="cosine")
    assert result.table["silhouette"][0] == cv.silhouette_score(rows, labels, metric="cosine")
    assert result.best["overall"] == "a"


def test_scale_corrects_a_dominant_feature():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": X[:, 0], "y": X[:, 1], "income": rng.normal(0, 1e4, 300)})
    candidates = {"true": LABELS, "rich": table["income"] > 0}
    raw, scaled = (cv.compare(table, candidates, scale=scale) for scale in (None, "standard"))
    assert raw.ranking[0] == "rich" and "income" in raw.notes[-1]
    assert scaled.ranking[0] == "true" and "income" not in str(scaled)
    flat = cv.compare(np.c_[X, X.sum(axis=1) * 1e-6], {"true": LABELS}, pca=2)
    assert flat.table["overall"][0] == pytest.approx(cv.overall_score(X, LABELS))


def test_tolerance_is_the_per_row_error_of_the_silhouette():
    rows, labels = make_blobs(20_000, 8, 3, spread=2)
    result = cv.compare(rows, [labels], indices="silhouette", tolerance=0.01)
    score = result.table["silhouette"][0]
    assert 0 < abs(score - cv.silhouette_score(rows, labels)) < 0.01
    expected = cv.silhouette_score(rows, labels, tolerance=0.01, random_state=0)
    assert score == pytest.approx(expected, abs=1e-12)
    with pytest.raises(ValueError, match="tolerance"):
        cv.compare(X, [LABELS], tolerance=-1)


def test_candidate_containers_are_equivalent():
    named = {"joined": JOINED, "true": LABELS}
    expected = cv.compare(X, named).table["overall"]
    frame, matrix = pd.DataFrame(named), np.column_stack([JOINED, LABELS])
    table = pd.DataFrame(X, columns=["x", "y"]).join(frame)
    for rows, candidates, first in [
        (X, frame, "true"),
        (X, pa.table(named), "true"),
        (X, matrix, 1),
        (X, matrix.T, 1),
        (X, [JOINED, LABELS], 1),
        (table, ["joined", "true"], "true"),
        (table, table.columns[2:], "true"),
    ]:
        result = cv.compare(rows, candidates)
        assert result.ranking[0] == first
        np.testing.assert_allclose(result.table["overall"], expected)


@pytest.mark.parametrize("candidates", [{}, [], LABELS, LABELS.tolist(), pd.Series(LABELS), None])
def test_unsupported_candidate_containers_are_rejected(candidates):
    with pytest.raises(TypeError, match="candidates must map names to labels"):
        cv.compare(X, candidates)


def test_error_names_the_invalid_candidate():
    with pytest.raises(ValueError, match="candidate 'short'"):
        cv.compare(X, {"complete": LABELS, "short": LABELS[1:]})
    with pytest.raises(ValueError, match="2 candidates are named 'a'"):
        cv.compare(X, pd.DataFrame(np.c_[LABELS, JOINED], columns=["a", "a"]))


def test_command_matches_compare(tmp_path, capsys):
    table = pd.DataFrame({"x": X[:, 0] * 1e3, "y": X[:, 1], "joined": JOINED, "true": LABELS})
    table.to_csv(tmp_path / "rows.csv", index=False)
    flags = "--labels-column joined --labels-column true --scale standard --pca 2 --tolerance 0.01"
    assert main(["compare", str(tmp_path / "rows.csv"), *flags.split(), "--json"]) == 0
    expected = cv.compare(table, ["joined", "true"], scale="standard")
    printed = json.loads(capsys.readouterr().out)
    assert printed["ranking"] == ["true", "joined"]
    assert printed["table"][0]["overall"] == pytest.approx(expected.table["overall"][0])


def test_obs_columns_are_candidates():
    from tests.inputs.anndata_data import make_anndata

    assert cv.compare(make_anndata(), ["coarse", "type"]).best["silhouette"] == "type"


def test_random_state_seeds_the_sample():
    rows, labels = make_blobs(2500, 3, 4, spread=2)
    results = [cv.compare(rows, [labels], indices="overall", random_state=s) for s in (None, 0, 1)]
    default, first, second = (result.table["overall"][0] for result in results)
    assert default == first != second == cv.overall_score(rows, labels, random_state=1)


@pytest.mark.parametrize("n_features", [2, 8])
@pytest.mark.parametrize("defect", ["merged neighbors", "split", "merged opposites", "noise"])
def test_page_shows_the_terms_and_why_the_runner_up_lost(defect, n_features):
    rng, labels = np.random.default_rng(0), np.arange(240) % 6
    angles = np.pi * np.array([0, 0.2, 0.65, 0.85, 1.3, 1.5])[labels]
    rows = rng.normal(size=(240, n_features))
    rows[:, :2] += 15 * np.column_stack([np.cos(angles), np.sin(angles)])
    other = {
        "merged neighbors": labels // 2,
        "split": 2 * labels + (np.arange(240) % 12 < 6),
        "merged opposites": labels % 3,
        "noise": np.where(labels > 3, -1, labels),
    }[defect]
    result = cv.compare(rows, {"other": other, "true": labels})
    names = ["coverage", "community", "isolation", "separation"]
    best, second = (np.array(compute_reference_terms(rows, each)) for each in (labels, other))
    np.testing.assert_allclose(result.to_pandas()[names], [best, second])
    np.testing.assert_allclose(
        result.table["overall"], [v[0] * v[1:].sum() for v in (best, second)]
    )
    losses = (best - second) * [second[1:].sum(), *[best[0]] * 3]
    position = losses.argmax()
    values = [format(v[position], "z.3f" if position else ".1%") for v in (second, best)]
    sentence = f"mainly for its lower {names[position]} ({values[0]} against {values[1]})."
    text = " ".join(str(result).split())
    assert sentence in text and sentence in result.to_html()
    assert f"true 6 100.0% {best[1:].sum():.3f}" in text
    assert "true " + " ".join(f"{value:z.3f}" for value in best[1:]) in text
