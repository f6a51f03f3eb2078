"""A small AnnData, and writing it in each of its forms."""

import numpy as np
import pandas as pd

from tests.optional import ad
from tests.support import make_blobs

PCS, CODES = make_blobs(90, 5, 3)
COUNTS = np.random.default_rng(0).poisson(0.1 + 2.0 * (np.arange(60) % 20 == CODES[:, None]))
COUNTS = COUNTS.astype(np.float32)
TYPES = ["T cell", "B cell", "NK"]  # not in alphabetical order
NAMES = [f"AAC{row:03}-1" for row in range(90)]
WEIGHTS = np.arange(90) % 4 / 2


def make_anndata(container=np.asarray, n_genes=60):
    obs = {
        "type": pd.Categorical.from_codes(CODES, [*TYPES, "absent"]),
        "coarse": CODES // 2,
        "weight": WEIGHTS,
    }
    adata = ad.AnnData(container(COUNTS[:, :n_genes]), obs=pd.DataFrame(obs, index=NAMES))
    adata.obsm["X_pca"], adata.obsm["X_umap"] = PCS, PCS[:, :2].copy()
    adata.layers["roots"] = container(np.sqrt(COUNTS[:, :n_genes]))
    return adata


def write_anndata(adata, path):
    for table in (adata.obs, adata.var):  # anndata 0.12 cannot write the strings of pandas 3
        table.index = table.index.astype(object)
    types = adata.obs["type"].cat
    adata.obs["type"] = types.rename_categories(types.categories.astype(object))
    (adata.write_zarr if str(path).endswith(".zarr") else adata.write_h5ad)(path)
    return path
