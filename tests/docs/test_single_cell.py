"""The worked example on real cells, and the file that scanpy ships them in."""

import runpy
from pathlib import Path

import pytest
from sklearn import metrics

import gpu_clustval as cv
from tests.docs.test_docs import ROOT, require_library


@pytest.fixture(autouse=True)
def scanpy():
    require_library("scanpy")
    require_library("igraph")
    import scanpy

    return scanpy


def test_the_example_chooses_a_clustering_that_follows_the_cell_types(capsys):
    names = runpy.run_path(str(ROOT / "examples" / "single_cell.py"))
    adata, report = names["adata"], names["report"]
    expected = metrics.silhouette_score(adata.obsm["X_pca"], adata.obs["chosen"])
    assert report.scores["silhouette"] == pytest.approx(expected, abs=1e-5)
    assert metrics.adjusted_rand_score(adata.obs["bulk_labels"], adata.obs["chosen"]) > 0.4
    assert {row["id"] for row in report.suspects} <= set(adata.obs_names)
    assert "Best parameters: resolution=" in capsys.readouterr().out


def test_a_file_from_an_early_anndata(scanpy):
    paths = list(Path(scanpy.datasets.__file__).parent.glob("*pbmc68k_reduced.h5ad"))
    if not paths:
        pytest.skip("this scanpy ships the cells in another form")
    adata = scanpy.datasets.pbmc68k_reduced()
    result = cv.silhouette(paths[0], "bulk_labels")
    expected = metrics.silhouette_score(adata.obsm["X_pca"], adata.obs["bulk_labels"])
    assert result.score == pytest.approx(expected, abs=1e-5)
    assert result.clusters.tolist() == adata.obs["bulk_labels"].cat.categories.tolist()
