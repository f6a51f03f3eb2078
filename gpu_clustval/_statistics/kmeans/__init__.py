"""The built-in k-means."""
