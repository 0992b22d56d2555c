"""Transfers between the arena and a file."""
