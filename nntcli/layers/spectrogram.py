"""Layers that turn sound into a spectrogram, and that augment one. A spectrogram is 1:T:bands."""

import math
from collections.abc import Iterator, Sequence

from nntcli.config.values import Count, Fraction, NonNegative, Positive, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.fourier import FourierTransform
from nntcli.layers.layer import Layer, Ops
from nntcli.ops.dtypes import FLOAT32
from nntcli.ops.formula import (
    Formula,
    cos,
    exp,
    floor,
    if_greater,
    log,
    maximum,
    minimum,
    value,
)
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign, positions
from nntcli.ops.matmul import linear
from nntcli.ops.op import Op
from nntcli.ops.pooling import GlobalMax
from nntcli.ops.tensor import CHANNELS_LAST, PLAIN, View

USUAL_FRAME_SECONDS, USUAL_HOP_SECONDS = 0.025, 0.010
MAX_FRAME_LENGTH = 4096  # so that a sample's number times a bin's is exact in float32
MAX_DYNAMIC_RANGE = 150  # decibels; float32 resolves no more
MEL_CORNER = 700  # in Hz. The mel scale is proportional to ln(1 + frequency / MEL_CORNER)
SILENCE = 1e-30  # keeps a silent clip from becoming NaN


class LogMel(Layer, names="log_mel"):
    """Turns raw sound into a log-mel spectrogram: 1:1:samples becomes 1:frames:bands.

    Each frame is multiplied by a periodic Hann window. The squared magnitudes of its Fourier
    transform are summed by triangular filters of height 1, evenly spaced on HTK's mel scale.
    y = ln(that power + epsilon). The ends are not padded, and the arithmetic is always float32.
    """

    sample_rate: Count
    """The samples in a second. Sound files are resampled to this rate."""
    frame_length: Count | None = None
    """The samples in a frame, which is also the length of the transform; by default 25 ms."""
    hop_length: Count | None = None
    """The samples from the start of one frame to that of the next; by default 10 ms."""
    bands: Count = 40
    """The number of mel filters."""
    min_frequency: NonNegative = 0.0
    """Where the lowest filter starts, in Hz."""
    max_frequency: Positive | None = None
    """Where the highest filter ends, in Hz; by default, half the sample rate."""
    epsilon: Positive = 1e-6
    """A small number that is added to the power, so that it is never 0."""
    dynamic_range: Positive | None = None
    """Makes the result independent of loudness: y = ln(1 + power / floor), where the floor is this
    many decibels below the clip's greatest power. Silence is then 0, and `epsilon` is not used."""

    passes_derivative = False

    @property
    def frame(self) -> int:
        return self.frame_length or max(round(self.sample_rate * USUAL_FRAME_SECONDS), 1)

    @property
    def hop(self) -> int:
        return self.hop_length or max(round(self.sample_rate * USUAL_HOP_SECONDS), 1)

    @property
    def bins(self) -> int:
        return self.frame // 2 + 1

    @property
    def top_frequency(self) -> float:
        return self.max_frequency or self.sample_rate / 2

    @property
    def mel_step(self) -> float:
        """The logarithm of the ratio of neighbouring edges, each with MEL_CORNER added."""
        ratio = (MEL_CORNER + self.top_frequency) / (MEL_CORNER + self.min_frequency)
        return math.log(ratio) / (self.bands + 1)

    @property
    def floor_ratio(self) -> float:
        return math.pow(10, -(self.dynamic_range or 0) / 10)

    def edge(self, number: int) -> float:
        """Filter n rises from edge n to edge n + 1, and falls to edge n + 2. They are in Hz."""
        return (MEL_CORNER + self.min_frequency) * math.exp(number * self.mel_step) - MEL_CORNER

    def finalize(self, init: InitLayerContext) -> Shape:
        init.expect(0, "the sound", 1, 1, None)
        self._check(init)
        init.layout = PLAIN
        init.weight_type = init.dtype = FLOAT32  # a quiet band would drown in rounding errors
        init.settled.update(
            frame_length=self.frame, hop_length=self.hop, max_frequency=self.top_frequency
        )
        return Shape(1, (init.input.width - self.frame) // self.hop + 1, self.bands)

    def _check(self, init: InitLayerContext) -> None:
        if self.frame > (longest := min(init.input.width, MAX_FRAME_LENGTH)):
            cause = f"a frame has {self.frame:,} samples, but at most {longest:,} are possible"
            raise init.error("frame_length", cause, "Give a smaller 'frame_length'.")
        if self.top_frequency > self.sample_rate / 2:
            raise init.error("max_frequency", "'max_frequency' is above half the sample rate")
        if self.min_frequency >= self.top_frequency:
            cause = f"'min_frequency' must be below {self.top_frequency:g} Hz"
            raise init.error("min_frequency", cause)
        if (self.dynamic_range or 0) > MAX_DYNAMIC_RANGE:
            cause = f"'dynamic_range' can be at most {MAX_DYNAMIC_RANGE} decibels"
            raise init.error("dynamic_range", cause)
        spacing = self.sample_rate / self.frame
        for band in range(self.bands):
            first_bin_inside = math.floor(self.edge(band) / spacing) + 1
            if first_bin_inside * spacing >= self.edge(band + 2):
                cause = f"band {band + 1} lies between two frequencies of the transform"
                raise init.error("bands", cause, "Give fewer 'bands', or a longer 'frame_length'.")

    def forward(self, run: RunLayerContext) -> Ops:
        # All tables are made anew in each step, so they take no memory outside it.
        transform = FourierTransform.of_length(self.frame)
        x, (batch, _, count, _) = run.input, run.output.shape
        frames = View(x.tensor, (batch, count, self.frame), (x.strides[0], self.hop, 1), x.offset)
        window = run.tensor("window", (self.frame,))
        angle = positions(window.shape, 0) * (2 * math.pi / self.frame)
        yield assign(window, 0.5 - 0.5 * cos(angle))
        windowed = run.tensor("windowed", frames.shape)
        yield assign(windowed, value(frames) * window)
        power = run.tensor("power", (batch * count, *transform.bins_shape))
        yield from transform.power(run, power, windowed)
        filters = run.tensor("filters", (*transform.bins_shape, self.bands))
        yield from self._fill_filters(run, filters, transform)
        mel = run.tensor("mel", run.output.shape)
        yield linear(mel, power, filters.reshape(-1, self.bands))
        if self.dynamic_range:
            peak = run.tensor("peak", (batch, 1, 1, 1))
            yield from _peak(run, peak, mel)
            yield assign(
                run.output, log(value(mel) / (value(peak) * self.floor_ratio + SILENCE) + 1)
            )
        else:
            yield assign(run.output, log(value(mel) + self.epsilon))

    def _fill_filters(
        self, run: RunLayerContext, filters: View, transform: FourierTransform
    ) -> Iterator[Op]:
        edges = run.tensor("edges", (self.bands + 2,))
        growth = exp(positions(edges.shape, 0) * self.mel_step)
        yield assign(edges, growth * (MEL_CORNER + self.min_frequency) - MEL_CORNER)
        low, middle, high = (value(edges.slice(0, range(n, n + self.bands))) for n in range(3))
        number, share = transform.bins(filters.shape)
        frequency = number * (self.sample_rate / self.frame)
        rising, falling = (frequency - low) / (middle - low), (high - frequency) / (high - middle)
        yield assign(filters, maximum(0, minimum(rising, falling)) * share)

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return 2, 3


def _peak(run: RunLayerContext, peak: View, spectrogram: View) -> Iterator[Op]:
    """peak = each sample's maximum. Bands are taken for channels, which are searched in vectors."""
    by_band = run.tensor("by_band", (run.batch, spectrogram.shape[3], 1, 1), CHANNELS_LAST)
    stages = (by_band, spectrogram.transpose(0, 3, 1, 2)), (peak, by_band.transpose(0, 2, 3, 1))
    for stage, (out, x) in enumerate(stages):
        argmax, ties = (run.tensor(f"{name}{stage}", out.shape) for name in ("argmax", "ties"))
        yield GlobalMax(out, argmax, ties, x)


class AugmentSpectrogram(Layer, names="preprocess_spectrogram"):
    """Augments training spectrograms, 1:frames:bands, with shifts, noise and masks.

    Each sample draws its own changes, evenly up to the limits below. A mask sets its values to 0,
    which is silence after a `log_mel` with a `dynamic_range`.
    """

    time_shift: Fraction = 0.0
    """The largest shift either way, as a share of the frames. What leaves at one end enters at the
    other."""
    time_stretch: Fraction = 0.0
    """The share by which the sound may become faster or slower. Its pitch does not change."""
    time_mask: Fraction = 0.0
    """The longest run of frames that is masked, as a share of them all."""
    band_mask: Fraction = 0.0
    """The widest run of bands that is masked, as a share of them all."""
    noise: NonNegative = 0.0
    """The loudest background noise, in decibels above the floor of a `log_mel` with a
    `dynamic_range`. Half of the samples get some. Its level is drawn for the lowest and for the
    highest band, and changes evenly between them."""

    def finalize(self, init: InitLayerContext) -> Shape:
        if self.noise > MAX_DYNAMIC_RANGE:
            raise init.error("noise", f"'noise' can be at most {MAX_DYNAMIC_RANGE} decibels")
        init.expect(0, "the spectrogram", 1, None, None)
        init.layout = PLAIN
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        if not run.training:
            yield assign(run.output, run.input)
            return
        batch, _, frames, bands = run.input.shape
        draws = run.tensor("draws", (batch, 6, 1, 1))
        yield assign(draws, run.noise("chance", draws))
        shift, stretch, *for_masks = map(value, draws.parts(1, 6))

        index = run.tensor("index", (batch, 1, frames, 1))
        speed = 1 + (2 * stretch - 1) * self.time_stretch
        start = (2 * shift - 1) * (self.time_shift * frames)
        source = floor(positions(index.shape, 2) * speed + start + 0.5)
        yield assign(index, source - floor((source + 0.5) / frames) * frames)
        moved = run.tensor("moved", run.input.shape)
        out, table = (view.reshape(batch, frames, bands) for view in (moved, run.input))
        yield Gather(out, table, index.reshape(batch, frames, 1), run.samples)

        kept_frames = run.tensor("kept_frames", index.shape)
        yield assign(kept_frames, _outside_mask(kept_frames, 2, self.time_mask, *for_masks[:2]))
        kept_bands = run.tensor("kept_bands", (batch, 1, 1, bands))
        yield assign(kept_bands, _outside_mask(kept_bands, 3, self.band_mask, *for_masks[2:]))
        heard = value(moved)
        if self.noise:
            power = run.tensor("noise_power", kept_bands.shape)
            yield from self._fill_noise_power(run, power)
            heard = log(exp(heard) + 2 * value(run.noise("flicker", moved)) * power)
        yield assign(run.output, heard * kept_frames * kept_bands)

    def _fill_noise_power(self, run: RunLayerContext, power: View) -> Iterator[Op]:
        """power[batch, 1, 1, bands] = the mean power of each sample's noise."""
        draws = run.tensor("noise_draws", (run.batch, 3, 1, 1))
        yield assign(draws, run.noise("levels", draws))
        coin, lowest, highest = map(value, draws.parts(1, 3))
        share = lowest + (highest - lowest) * positions(power.shape, 3) / power.shape[3]
        level = exp(share * (self.noise * math.log(10) / 10))
        yield assign(power, if_greater(coin, 0.5, level, 0))


def _outside_mask(line: View, axis: int, share: float, extent: Formula, place: Formula) -> Formula:
    """0 in a run along the axis, and 1 elsewhere. `extent` and `place` are random, in [0, 1)."""
    size = line.shape[axis]
    width = floor(extent * (share * size) + 0.5)
    offset = positions(line.shape, axis) - floor(place * (size + 1 - width))
    return if_greater(0, offset, 1, if_greater(width, offset, 0, 1))
