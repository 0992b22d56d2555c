"""Gives every tensor a planned place."""
