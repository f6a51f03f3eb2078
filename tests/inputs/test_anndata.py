"""An AnnData as X, with the names of columns of its obs."""

import numpy as np
import pytest
from scipy import sparse
from sklearn import metrics

import gpu_clustval as cv
from gpu_clustval._execution.arguments import check_inputs
from gpu_clustval._inputs.options import Options
from tests.inputs.anndata_data import (
    CODES,
    COUNTS,
    NAMES,
    PCS,
    TYPES,
    WEIGHTS,
    make_anndata,
    write_anndata,
)
from tests.optional import ad

CONTAINERS = [np.asarray, sparse.csr_matrix, sparse.csc_matrix]


def approximate_silhouette(matrix, labels=CODES):
    return pytest.approx(metrics.silhouette_score(matrix, labels), abs=1e-5)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("backed", [False, True])
def test_use_rep_names_the_matrix(tmp_path, container, backed):
    adata = make_anndata(container)
    if backed:
        adata = ad.read_h5ad(write_anndata(adata, tmp_path / "a.h5ad"), backed="r")
    expected = {None: PCS, "X_umap": PCS[:, :2], "X": COUNTS, "roots": np.sqrt(COUNTS)}
    for use_rep, matrix in expected.items():
        assert cv.silhouette_score(adata, "type", use_rep=use_rep) == approximate_silhouette(matrix)
    assert cv.silhouette_score(adata.X, CODES) == approximate_silhouette(COUNTS)


def test_anndata_view():
    adata = make_anndata(sparse.csr_matrix)
    view = adata[adata.obs["weight"] > 0]
    result = cv.silhouette_score(view, "type", use_rep="X")
    assert result == approximate_silhouette(COUNTS[WEIGHTS > 0], CODES[WEIGHTS > 0])


def test_default_representation_matches_scanpy():
    assert cv.silhouette_score(make_anndata(n_genes=50), "type") == approximate_silhouette(
        COUNTS[:, :50]
    )
    wide = make_anndata(n_genes=51)
    assert cv.silhouette_score(wide, "type") == approximate_silhouette(PCS)
    del wide.obsm["X_pca"]
    with pytest.raises(ValueError, match=r"51 variables and no 'X_pca'.*use_rep to one of 'X', "):
        cv.silhouette_score(wide, "type")
    assert "X_pca" not in wide.obsm


def test_report_uses_obs_names_and_categories():
    adata = make_anndata()
    adata.obs.loc[NAMES[7], "type"] = TYPES[(CODES[7] + 1) % 3]
    report = cv.evaluate(adata, "type", truth="coarse", indices=["silhouette", "ari"])
    assert [row["cluster"] for row in report.clusters] == TYPES
    assert next(iter(report.suspects))["id"] == NAMES[7]
    expected = metrics.adjusted_rand_score(CODES // 2, adata.obs["type"])
    assert report.scores["adjusted_rand"] == pytest.approx(expected)
    assert next(iter(cv.evaluate(adata, "type", ids="weight").suspects))["id"] == WEIGHTS[7]


def test_weights_and_candidates_by_name():
    result = cv.davies_bouldin_score(make_anndata(), "type", sample_weight="weight")
    assert result == cv.davies_bouldin_score(PCS, CODES, sample_weight=WEIGHTS)
    assert cv.compare(make_anndata(), {"a": "coarse", "b": "type"}).best["silhouette"] == "b"


def test_series_index_must_match_obs_names():
    adata = make_anndata()
    assert cv.silhouette_score(adata, adata.obs["type"]) == approximate_silhouette(PCS)
    with pytest.raises(ValueError, match=r"labels\.loc\[X\.obs_names\]"):
        cv.silhouette_score(adata, adata.obs["type"][::-1])


@pytest.mark.parametrize(
    ("labels", "use_rep", "message"),
    [
        ("Type", None, "adata.obs has no column 'Type': did you mean 'type'"),
        ("type", "pca", "no use_rep='pca': did you mean 'X_pca'"),
        ("type", 3, "must be a name"),
    ],
)
def test_unknown_name_error_suggests_the_closest(labels, use_rep, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cv.silhouette_score(make_anndata(), labels, use_rep=use_rep)


def test_backed_sparse_matrix_beyond_the_memory_limit_stays_on_disk(tmp_path):
    adata = ad.concat([make_anndata(sparse.csr_matrix)] * 10, index_unique="_")
    adata.X = sparse.csr_matrix(adata.X.toarray() + 1)
    backed = ad.read_h5ad(write_anndata(adata, tmp_path / "a.h5ad"), backed="r")
    options = {"use_rep": "X", "memory_limit": "1.5MB"}
    assert not check_inputs(backed, Options(**options)).rows.in_memory
    result = cv.silhouette_score(backed, "type", **options)
    assert result == approximate_silhouette(adata.X, adata.obs["type"])
    adata.X = adata.X.tocsc()
    with pytest.raises(cv.JobTooLargeError, match="Save it as CSR"):
        by_columns = ad.read_h5ad(write_anndata(adata, tmp_path / "b.h5ad"), backed="r")
        cv.silhouette_score(by_columns, "type", **options)


def test_cupy_arrays_stay_on_their_device(device, monkeypatch):
    import cupy

    adata = make_anndata()
    # anndata accepts real CuPy arrays, but not those of the emulator.
    monkeypatch.setattr(ad.AnnData, "obsm", {"X_pca": cupy.asarray(PCS)})
    result = cv.silhouette(adata, "type")
    assert (result.backend, result.score) == ("cupy", approximate_silhouette(PCS))


def test_dask_arrays():
    dask_array = pytest.importorskip("dask.array")
    adata = make_anndata()
    adata.obsm["X_pca"] = dask_array.from_array(PCS, chunks=(40, -1))
    result = cv.silhouette(adata, "type")
    assert (result.clusters.tolist(), result.score) == (TYPES, approximate_silhouette(PCS))


def test_obs_names_are_read_from_a_file_only_when_needed(tmp_path):
    adata = make_anndata()
    path = write_anndata(adata, tmp_path / "a.h5ad")
    with pytest.raises(ValueError, match="another order"):
        cv.silhouette_score(path, adata.obs["type"].iloc[::-1])
    with pytest.importorskip("h5py").File(path, "r+") as file:
        file["obs/_index"].attrs["encoding-type"] = "unreadable"
    assert cv.silhouette_score(path, "type") == approximate_silhouette(PCS)
    with pytest.raises(ValueError, match="damaged"):
        cv.evaluate(path, "type")


@pytest.mark.parametrize("use_rep", ["X", "roots"])
def test_var_names_align_a_later_batch(use_rep):
    adata = make_anndata(np.asarray)
    monitor = cv.DriftMonitor(adata, "type", use_rep=use_rep)
    assert monitor.predict(adata[:, ::-1].copy()).tolist() == monitor.predict(adata).tolist()
    adata.var_names = [f"other {name}" for name in adata.var_names]
    with pytest.raises(ValueError, match="lacks the columns"):
        monitor.predict(adata)


def test_series_with_other_cell_names_is_rejected():
    adata = make_anndata()
    with pytest.raises(ValueError, match=rf"different ids.*{NAMES[0]!r}.*'S1_{NAMES[0]}'"):
        cv.silhouette_score(adata, adata.obs["type"].rename("S1_{}".format))
