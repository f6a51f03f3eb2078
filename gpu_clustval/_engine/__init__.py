"""The interface between the workflows and everything that reads rows.

A workflow validates its arguments with `check_inputs`, receives a `Dataset` from `run_workflow`,
and applies the operations below. It needs no knowledge of backends, blocks, transforms or Dask.
"""

from gpu_clustval._backends.arrays import (
    get_namespace,
    is_on_device,
    is_sparse,
    move_to_same_device,
    to_dense,
    to_host,
)
from gpu_clustval._backends.base import Array
from gpu_clustval._backends.segments import split_evenly
from gpu_clustval._engine.centroids import (
    assign_nearest,
    build_coordinate_map,
    compute_centroid_separations,
    compute_moments,
    create_centroids,
    find_nearest,
    to_coordinates,
)
from gpu_clustval._engine.dataset import Dataset, run_workflow
from gpu_clustval._engine.device import Device
from gpu_clustval._engine.operations import (
    RowSilhouettes,
    compute_feature_ranges,
    compute_feature_scales,
    compute_index,
    compute_silhouette,
    describe_dominance,
    find_neighbors,
    fit_kmeans,
    fit_preprocessing,
    fit_projection,
    refine_kmeans,
    uses_mini_batches,
)
from gpu_clustval._engine.rows import (
    RowBlock,
    cross_tabulate,
    draw_sample,
    map_blocks,
    read_all_rows,
    read_rows,
    reduce_blocks,
    reduce_per_row,
    sum_by_cluster,
)
from gpu_clustval._execution.arguments import check_inputs
from gpu_clustval._execution.blocks import PerRow
from gpu_clustval._execution.preparation import ALL_PAIRS, FEW_DISTANCES
from gpu_clustval._statistics.centroids import Centroids
from gpu_clustval._statistics.pca import compute_principal_axes
from gpu_clustval._statistics.preprocessing import Preprocessing
from gpu_clustval._statistics.sampling import Sample, hash_to_uniforms
from gpu_clustval._statistics.transforms import compute_squared_norms, normalize_rows

__all__ = [
    "ALL_PAIRS",
    "FEW_DISTANCES",
    "Array",
    "Centroids",
    "Dataset",
    "Device",
    "PerRow",
    "Preprocessing",
    "RowBlock",
    "RowSilhouettes",
    "Sample",
    "assign_nearest",
    "build_coordinate_map",
    "check_inputs",
    "compute_centroid_separations",
    "compute_feature_ranges",
    "compute_feature_scales",
    "compute_index",
    "compute_moments",
    "compute_principal_axes",
    "compute_silhouette",
    "compute_squared_norms",
    "create_centroids",
    "cross_tabulate",
    "describe_dominance",
    "draw_sample",
    "find_nearest",
    "find_neighbors",
    "fit_kmeans",
    "fit_preprocessing",
    "fit_projection",
    "get_namespace",
    "hash_to_uniforms",
    "is_on_device",
    "is_sparse",
    "map_blocks",
    "move_to_same_device",
    "normalize_rows",
    "read_all_rows",
    "read_rows",
    "reduce_blocks",
    "reduce_per_row",
    "refine_kmeans",
    "run_workflow",
    "split_evenly",
    "sum_by_cluster",
    "to_coordinates",
    "to_dense",
    "to_host",
    "uses_mini_batches",
]
