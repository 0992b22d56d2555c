"""Convolution: the choice among a matrix product, Winograd's method and the depthwise kernels."""
