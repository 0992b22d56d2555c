"""Convolution that is depthwise, or in very narrow groups."""
