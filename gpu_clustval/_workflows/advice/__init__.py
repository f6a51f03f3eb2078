"""Statistical tests on samples of a clustering: structure, merges, splits and exemplars."""
