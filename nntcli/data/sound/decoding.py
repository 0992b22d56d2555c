"""Decodes one sound file. Only child processes import this module, and with it its libraries.

A file is mixed and resampled a block at a time, so memory depends on neither its length nor its
channels.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from nntcli.data.sound.clips import Clips
from nntcli.errors import InputError

STARTS_PER_SECOND = 100  # at which the clip of a longer sound may begin
BLOCK_VALUES = 2**15
MIN_RATE, MAX_RATE = 100, 2_000_000  # a header that states another is damaged
LARGEST_SAMPLE = 2.0**31  # floats may have the scale of integers; more would overflow when squared
LIBRARY_BYTES = 8 << 20  # a measured upper bound for the blocks, the codec and the resampler

Floats = NDArray[np.float32]


class Header(NamedTuple):
    sample_rate: int
    seconds: float


def read_header(path: str) -> Header:
    with _opened(path) as sound:
        return Header(sound.samplerate, sound.frames / sound.samplerate)


def read_clip(path: str, clips: Clips) -> tuple[Floats, bool]:
    """Returns the sound in mono, at the rate and length of `clips`, and whether it was cut.

    A shorter sound gets zeros at its end. Of a longer one, the loudest part is taken.
    """
    clip, most, is_cut = np.zeros(clips.length, np.float32), -1.0, False
    with _opened(path) as sound:
        blocks = _resampled(_mono_blocks(sound, path), sound.samplerate, clips.sample_rate)
        for stretch in _stretches(blocks, clips):
            is_cut |= len(stretch) > clips.length
            part, energy = _loudest_part(stretch, clips)
            if energy > most:
                clip[: len(part)], most = part, energy
    return clip, is_cut


def needed_bytes(clips: Clips) -> int:
    """The memory that `read_clip` takes, while its caller still holds the clip before."""
    stretch = 2 * clips.length + clips.sample_rate
    # A stretch is joined from its blocks while the one before it is still held.
    return 4 * (3 * stretch + 2 * clips.length) + LIBRARY_BYTES


@contextmanager
def _opened(path: str) -> Iterator[soundfile.SoundFile]:
    hint = "Remove it, or save it again as WAV, FLAC or Ogg."
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        raise InputError(path, "this is not a file", hint)  # opening a pipe would wait for ever
    try:
        # Python opens it, since libsndfile would not say why it cannot.
        with open(path, "rb") as file:  # noqa: PTH123
            if not os.fstat(file.fileno()).st_size:
                raise InputError(path, "this file is empty", hint)
            with soundfile.SoundFile(os.dup(file.fileno())) as sound:
                if not MIN_RATE <= sound.samplerate <= MAX_RATE:
                    cause = f"its sample rate is {sound.samplerate:,} Hz"
                    raise InputError(path, f"{cause}, not from {MIN_RATE} to {MAX_RATE:,}", hint)
                yield sound
    except OSError as error:
        raise InputError(path, f"cannot read it: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        cause = f"this sound is damaged, or in an unknown format: {error.error_string.rstrip('.')}"
        raise InputError(path, cause, hint) from None


def _mono_blocks(sound: soundfile.SoundFile, path: str) -> Iterator[Floats]:
    # A block is at most a second, since resampling may make it many times as long.
    frames = min(BLOCK_VALUES // sound.channels, sound.samplerate)
    done = 0  # some codecs cannot tell their position
    while len(block := sound.read(frames, "float32", always_2d=True)):
        if not (is_usable := abs(block) <= LARGEST_SAMPLE).all():
            frame, channel = np.argwhere(~is_usable)[0]
            seconds = (done + frame) / sound.samplerate
            cause = f"the sample at {seconds:.3f} s is {block[frame, channel]:g}"
            raise InputError(
                path, cause, "Samples should be from -1 to 1. Mend or remove the file."
            )
        yield sum(block.T) / sound.channels  # far quicker than a mean along so short an axis
        done += len(block)
    if not done:
        raise InputError(path, "this sound has no samples", "Remove it, or record it again.")


def _resampled(blocks: Iterator[Floats], own_rate: int, rate: int) -> Iterator[Floats]:
    if own_rate == rate:
        yield from blocks
        return
    stream = soxr.ResampleStream(own_rate, rate, num_channels=1)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _stretches(blocks: Iterator[Floats], clips: Clips) -> Iterator[Floats]:
    """Joins the blocks into stretches that overlap, so that each possible clip lies in one."""
    held: list[Floats] = []
    count, step = 0, _search_step(clips)
    for block in blocks:
        if count >= 2 * clips.length:
            stretch = np.concatenate(held)
            yield stretch
            held = [stretch[(count - clips.length) // step * step :]]
            count = len(held[0])
        held.append(block)
        count += len(block)
    yield np.concatenate(held)


def _loudest_part(samples: Floats, clips: Clips) -> tuple[Floats, float]:
    """Returns the clip with the most energy, and that energy."""
    if len(samples) <= clips.length:
        return samples, 0.0  # it is the whole sound, or was searched with the stretch before
    step = _search_step(clips)
    pieces = samples[: len(samples) // step * step].reshape(-1, step)
    sums = np.cumsum(np.append(0.0, np.einsum("ps,ps->p", pieces, pieces)))
    count = clips.length // step
    energies = sums[count:] - sums[:-count]
    start = min(int(energies.argmax()) * step, len(samples) - clips.length)
    return samples[start : start + clips.length], float(energies.max())


def _search_step(clips: Clips) -> int:
    return min(max(clips.sample_rate // STARTS_PER_SECOND, 1), clips.length)
