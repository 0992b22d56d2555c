"""Kernels that only multiply, as fast as the CPU can. `--profile` compares products with them."""
