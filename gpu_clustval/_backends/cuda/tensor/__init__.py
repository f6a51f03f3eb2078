"""The tensor-core path: packed rows, sums of distances with error bounds, nearest centroids."""
