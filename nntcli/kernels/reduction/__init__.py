"""Sums along axes."""
