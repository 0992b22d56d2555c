"""Packed weights: how ops read them, and the kernels that convert to and from their panels."""
