"""Elementwise formulas."""
