"""Attention, a tile of scores at a time."""
