"""From Leiden resolutions to a chosen clustering of 700 blood cells. It needs scanpy and igraph.

The cells ship with scanpy, and are a sample of 10x Genomics' 68k PBMCs (Zheng et al., 2017).
"""

import scanpy as sc

import gpu_clustval as cv


def run_leiden(adata, resolution):
    sc.tl.leiden(adata, resolution=resolution, flavor="igraph", n_iterations=2, random_state=0)
    return adata.obs["leiden"]


# The principal components and the neighbor graph are precomputed.
adata = sc.datasets.pbmc68k_reduced()

# The known cell types add columns to the table, and do not affect the ranking.
tuning = cv.tune(
    adata,
    run_leiden,
    {"resolution": [0.1, 0.25, 0.5, 1.0, 2.0]},
    use_rep="X_pca",
    truth="bulk_labels",
    random_state=0,
)
print(tuning)

adata.obs["chosen"] = tuning.labels
report = cv.evaluate(adata, "chosen", use_rep="X_pca", truth="bulk_labels", n_suspects=5)
print(report)
