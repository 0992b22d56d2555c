"""Lays out text for a pipe or a terminal. It knows nothing of models; `Output` is its user."""
