"""Depthwise convolution, and convolution in groups so narrow that one vector holds several."""
