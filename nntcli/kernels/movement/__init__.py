"""Copying, transposing and padding."""
