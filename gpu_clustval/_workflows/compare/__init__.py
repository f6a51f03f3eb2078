"""`compare`: ranking several clusterings of the same rows."""
