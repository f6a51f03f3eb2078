"""`evaluate` and its report."""
