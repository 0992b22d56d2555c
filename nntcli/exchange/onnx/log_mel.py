"""The two constants of a log_mel layer, which an export writes and an import checks."""

import re

import numpy as np
from numpy.typing import NDArray

from nntcli.layers.spectrogram import LogMel

FILTERS_NAME = re.compile(
    r"/mel_filters/rate=(\d{1,9})/frame=\d+/bands=\d+/from=(\d+\.\d+)/to=(\d+\.\d+)"
)


def filters_name(layer: LogMel) -> str:
    """It states the frequencies, which the values would give only roughly."""
    sizes = f"rate={layer.sample_rate}/frame={layer.frame}/bands={layer.bands}"
    return f"/mel_filters/{sizes}/from={layer.min_frequency}/to={layer.top_frequency}"


def waves(layer: LogMel) -> NDArray[np.float64]:
    """[2 * bins, 1, 1, frame]: the window times each bin's cosine, and then times its sine."""
    phases = 2 * np.pi * np.arange(layer.frame) / layer.frame
    angles = np.outer(np.arange(layer.bins), phases)
    waves = np.concatenate([np.cos(angles), np.sin(angles)]) * (0.5 - 0.5 * np.cos(phases))
    return np.reshape(waves, (-1, 1, 1, layer.frame))


def filters(layer: LogMel) -> NDArray[np.float64]:
    """[bins, bands]"""
    frequencies = np.arange(layer.bins) * layer.sample_rate / layer.frame
    corners = ([layer.edge(band + n) for n in range(3)] for band in range(layer.bands))
    return np.stack([np.interp(frequencies, each, [0, 1, 0]) for each in corners], axis=1)
