"""Recurrences: a few ops that run once for each time step."""
