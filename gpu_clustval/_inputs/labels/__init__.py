"""Encoding of labels of any type as integer codes."""
