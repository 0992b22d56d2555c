"""Attention in incremental inference."""
