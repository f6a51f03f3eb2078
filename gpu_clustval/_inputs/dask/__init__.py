"""Conversion of Dask arrays and data frames to rows in a fixed order."""
