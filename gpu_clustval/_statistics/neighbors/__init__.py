"""The exact nearest-neighbor search, and the neighbor graphs of samples."""
