"""Readers of vectors, labels and ids from files, and the atomic writer."""

from gpu_clustval._files.loading import LoadedFiles, load_files, read_paths

__all__ = ["LoadedFiles", "load_files", "read_paths"]
