"""Pools each sequence into one row."""
