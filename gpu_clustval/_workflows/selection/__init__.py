"""`select_k`, `tune` and `stability`: workflows that fit a clusterer many times."""
