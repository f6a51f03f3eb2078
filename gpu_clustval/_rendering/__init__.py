"""Renders tables and arrays as text, HTML, SVG and JSON. All user-provided text is escaped."""
