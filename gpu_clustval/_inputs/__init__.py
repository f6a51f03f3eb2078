"""Conversion of containers to `Rows` and of labels to codes, and validation of options."""
