"""The reader for delimited text."""
