"""Chooses for `init` the rate and the length of the clips that a folder's sounds become."""

from collections.abc import Sequence
from math import ceil
from statistics import median_low

import numpy as np

from nntcli.data.sound.clips import Clips
from nntcli.data.sound.decoding import read_clip, read_header

USUAL_RATE, HIGH_RATE = 16_000, 32_000
HIGH_SOUNDS = 0.1  # the share of the sounds that must be too high for the usual rate
WHOLE_SOUNDS = 0.99  # the share of the sounds that a clip should hold whole
LONGEST_TO_MEDIAN = 3  # so that a few long sounds do not make all the others mostly padding
MAX_SECONDS, STEPS_PER_SECOND = 10, 10
MIN_LENGTH = 2400  # samples; enough for a starter's frames, at any rate
HEARD_SOUNDS = 40


def choose_clips(paths: Sequence[str]) -> Clips:
    """`paths` are a sample of the training set. Call it in a child process."""
    headers = list(map(read_header, paths))
    lengths = [header.seconds for header in headers]
    nearly_all = float(np.quantile(lengths, WHOLE_SOUNDS, method="higher"))
    seconds = min(nearly_all, LONGEST_TO_MEDIAN * median_low(lengths), MAX_SECONDS)
    tenths = max(ceil(seconds * STEPS_PER_SECOND), 1)

    def clips_at(rate: int) -> Clips:
        return Clips(rate, max(ceil(tenths * rate / STEPS_PER_SECOND), MIN_LENGTH))

    own_rate = median_low(header.sample_rate for header in headers)
    if own_rate > USUAL_RATE:
        heard, wide = paths[:: ceil(len(paths) / HEARD_SOUNDS)], clips_at(min(own_rate, HIGH_RATE))
        if sum(_is_high(path, wide) for path in heard) >= HIGH_SOUNDS * len(heard):
            return wide
    return clips_at(min(own_rate, USUAL_RATE))


def _is_high(path: str, clips: Clips) -> bool:
    """Whether the usual rate would lose two thirds of its energy. White noise loses only half."""
    clip, _ = read_clip(path, clips)
    power = abs(np.fft.rfft(clip.astype(np.float64))) ** 2
    highest_kept = len(power) * USUAL_RATE // clips.sample_rate
    return bool(power[highest_kept:].sum() > 2 * power[1:highest_kept].sum())
