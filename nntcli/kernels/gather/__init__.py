"""Lookups by index, and their gradients."""
