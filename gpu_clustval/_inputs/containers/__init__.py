"""Conversion of the arrays and tables of each supported library to `Rows`."""
