"""Upsampling, which runs on the kernels of formulas and of pooling."""
