"""The executor for Dask input, which is imported only for such input."""
