"""Benchmarks that need gigabytes, worker processes or a new interpreter."""
