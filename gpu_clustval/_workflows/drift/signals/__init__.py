"""The drift signals, and the statistical tests that they use."""
