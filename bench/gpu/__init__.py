"""Checks and timings of the CUDA backend, and its counts without a GPU."""
