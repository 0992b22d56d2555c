"""`scale`, `mean` and `std`, as a factor and an offset for each channel or column."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from nntcli.config.data_sets import DataSpec
from nntcli.config.values import require
from nntcli.data.ports import Port, Ports
from nntcli.data.typed_json import LARGEST_FLOAT32
from nntcli.errors import InputError

Affine = NDArray[np.float64]
"""[2, parts]: a factor, then an offset, for each of the equal parts that a sample is cut into."""

# Beyond these, unscaled values need float64. At this many standard deviations from zero, float32
# rounds a value by a thousandth of one.
MAX_FLOAT32_OFFSET = 2**14
MAX_FLOAT32_FACTOR = 1e30

Refusal = Callable[[str, str, str], InputError]
"""Makes an error from the key at fault, the cause and a hint."""


@dataclass(frozen=True)
class Scale:
    """x becomes (x * scale - mean) / std."""

    scale: float
    mean: list[float]
    std: list[float]
    per: Literal["channel", "column"] = "channel"

    def __post_init__(self) -> None:
        require(self, self.mean and min(self.std) > 0)
        require(self, self.per == "channel" or len(self.mean) == len(self.std))

    @property
    def is_identity(self) -> bool:
        return (self.scale, {*self.mean}, {*self.std}) == (1, {0}, {1})

    def affine(self, port: Port, refusal: Refusal) -> Affine:
        is_by_column = self.per == "column"
        for key, values in (("mean", self.mean), ("std", self.std)):
            if is_by_column:
                fits = port.shape.size % len(values) == 0
            else:
                fits = len(values) in (1, port.shape.channels)
            if not fits:
                cause = f"'{key}' has {len(values)} values, but [{port.layer}] takes {port.shape}"
                hint = "Give one value, or one for each channel. Write decimals with a point."
                raise refusal(key, cause, hint)
        mean, std = np.broadcast_arrays(self.mean, self.std)
        with np.errstate(over="ignore"):
            affine = np.array([self.scale / std, -mean / std])
        # A measured deviation may be as small as the data is, but a stated one may be a mistake.
        if not (abs(affine) <= (np.inf if is_by_column else LARGEST_FLOAT32)).all():
            raise refusal("std", "'std' is too small to divide by", "")
        return np.tile(affine, port.shape.size // len(mean)) if is_by_column else affine


def apply(affine: Affine, samples: NDArray[Any]) -> NDArray[np.float64]:
    """samples[count, ...], scaled in float64 as the loader does it."""
    factor, offset = affine[:, :, None]
    parts = samples.reshape(len(samples), len(factor), prod(samples.shape[1:]) // len(factor))
    scaled: NDArray[np.float64] = parts * factor
    scaled += offset
    return scaled.reshape(samples.shape)


def inverse(affine: Affine | None) -> Affine | None:
    if affine is None:
        return None
    factor, offset = affine
    return np.array([1 / factor, -offset / factor])


def needs_doubles(affine: Affine | None) -> bool:
    """Whether the unscaled values are too large for float32's precision, as Unix times are."""
    if affine is None:
        return False
    factor, offset = np.abs(affine).max(axis=1)
    return bool(offset > MAX_FLOAT32_OFFSET or factor > MAX_FLOAT32_FACTOR)


def stated_scale(spec: DataSpec) -> Scale | None:
    scale = Scale(spec.scaling.scale, list(spec.scaling.mean), list(spec.scaling.std))
    return None if scale.is_identity else scale


def affines(spec: DataSpec, ports: Ports) -> list[Affine | None]:
    """The scaling of each input, as the model file states it."""
    return scale_all(stated_scale(spec), ports, spec.scaling_section.error)


def scale_all(scale: Scale | None, ports: Ports, refusal: Refusal) -> list[Affine | None]:
    """Indices and masks are never scaled."""
    if not scale:
        return [None] * len(ports.inputs)
    is_mixed = any(port.limits is not None and np.isnan(port.limits).any() for port in ports.inputs)
    if is_mixed or all(port.limits is not None for port in ports.inputs):
        hint = "Remove 'scale', 'mean' and 'std', or give the other values an input of their own."
        raise refusal("scale", "scaling would change values that the model uses as indices", hint)
    return [scale.affine(port, refusal) if port.limits is None else None for port in ports.inputs]
