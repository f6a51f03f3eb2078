"""The algorithms that compute each row's a, b and neighbor."""
