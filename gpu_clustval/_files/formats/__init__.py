"""Readers for binary and structured file formats."""
