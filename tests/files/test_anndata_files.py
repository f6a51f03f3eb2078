"""AnnData as .h5ad and as Zarr, through the command and as a path."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import metrics

import gpu_clustval as cv
from gpu_clustval._cli.main import main
from gpu_clustval._files import load_files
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
from tests.inputs.checks import assert_rows

pytestmark = pytest.mark.filterwarnings("ignore:Writing zarr v2")
forms = pytest.mark.parametrize("path", ["a.h5ad", "a.zarr"])


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@forms
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_each_matrix_is_read_by_name(path, container):
    write_anndata(make_anndata(container), path)
    for name, matrix in {None: PCS, "X": COUNTS, "roots": np.sqrt(COUNTS)}.items():
        assert_rows(load_files(path, vector_column=name).rows, matrix)


@forms
def test_command_outputs_obs_names_and_categories(path, capsys):
    write_anndata(make_anndata(), path)
    line = f"score {path} --labels-column type --use-rep X_umap --samples out.csv --json"
    assert main(line.split()) == 0
    result = json.loads(capsys.readouterr().out)
    expected = metrics.silhouette_samples(PCS[:, :2], CODES)
    assert [row["cluster"] for row in result["clusters"]] == TYPES
    samples = pd.read_csv("out.csv")
    assert samples["id"].tolist() == NAMES
    assert samples["cluster"].tolist() == [TYPES[code] for code in CODES]
    np.testing.assert_allclose(samples["silhouette"], expected, atol=1e-5)


def test_anndata_path_as_x():
    result = cv.evaluate(write_anndata(make_anndata(), "a.h5ad"), "coarse", sample_weight="weight")
    expected = cv.evaluate(PCS, CODES // 2, sample_weight=WEIGHTS, ids=NAMES)
    assert result.scores == pytest.approx(expected.scores)
    assert [row["id"] for row in result.suspects] == [row["id"] for row in expected.suspects]
    with pytest.raises(ValueError, match=r"no 'tsne'. Set use_rep to one of .*'X_pca'"):
        cv.evaluate("a.h5ad", "type", use_rep="tsne")
    with pytest.raises(ValueError, match="same index values in another order"):
        cv.silhouette_score("a.h5ad", make_anndata().obs["type"][::-1])


def test_only_requested_arrays_are_read():
    write_anndata(make_anndata(sparse.csr_matrix), "a.h5ad")
    with pytest.importorskip("h5py").File("a.h5ad", "r+") as file:
        for name in ("X/indptr", "layers/roots/data", "obs/type/codes"):
            del file[name]
    loaded = load_files("a.h5ad", labels_columns=["coarse"])
    assert not loaded.rows.in_memory
    assert_rows(loaded.rows, PCS)
    with pytest.raises(ValueError, match=r"a\.h5ad: The file is truncated, damaged"):
        load_files("a.h5ad", labels_columns=["type"])


@pytest.mark.parametrize(("header", "id_column"), [("", None), ("barcode", None), ("c", "c")])
def test_label_file_is_joined_on_obs_names(header, id_column):
    write_anndata(make_anndata(), "a.h5ad")
    pd.Series(CODES, pd.Index(NAMES, name=header), name="leiden")[::-1].to_csv("labels.csv")
    loaded = load_files("a.h5ad", ["labels.csv"], id_column=id_column)
    assert loaded.labelings[0][1].tolist() == CODES.tolist()


def test_shards_preserve_categories():
    Path("parts").mkdir()
    write_anndata(make_anndata()[:40].copy(), "parts/1.h5ad")
    write_anndata(make_anndata()[40:].copy(), "parts/2.h5ad")
    result = cv.silhouette("parts", "type")
    assert sorted(result.clusters) == sorted(TYPES)
    assert result.score == pytest.approx(metrics.silhouette_score(PCS, CODES), abs=1e-5)


def test_layer_and_obs_column_with_the_same_name():
    adata = make_anndata()
    adata.obs["roots"] = CODES
    loaded = load_files(
        write_anndata(adata, "a.h5ad"), labels_columns=["roots"], vector_column="layers/roots"
    )
    assert_rows(loaded.rows, np.sqrt(COUNTS))
    assert loaded.labelings[0][1].tolist() == CODES.tolist()
