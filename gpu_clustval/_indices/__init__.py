"""One file for each index: its formula, written once for both backends."""
