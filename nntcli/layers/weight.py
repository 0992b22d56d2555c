"""A layer's weights and their first values."""

from dataclasses import dataclass
from math import prod, sqrt
from typing import Literal

from nntcli.ops.elementwise import Fill
from nntcli.ops.op import Op
from nntcli.ops.random import RandomFill, stream_of
from nntcli.ops.tensor import View

Initializer = Literal[
    "zeros",
    "ones",
    "none",
    "lecun_normal",
    "lecun_uniform",
    "xavier_normal",
    "xavier_uniform",
    "he_normal",
    "he_uniform",
]


@dataclass(frozen=True, eq=False)
class Weight:
    view: View  # shaped as files hold it, but laid out as kernels want it
    initializer: Initializer
    is_trained: bool
    regularizer: float  # the loss gains regularizer / 2 * |weight|^2
    decay: float  # the gradient gains decay * weight, and the loss nothing

    @property
    def name(self) -> str:
        return self.view.tensor.name

    def initialize(self, clock: View) -> Op:
        family, _, distribution = self.initializer.partition("_")
        if not distribution:
            return Fill(self.view, float(family == "ones"))
        fan_in, fan_out = _fans(self.view.shape)
        variance = {"lecun": 1 / fan_in, "he": 2 / fan_in, "xavier": 2 / (fan_in + fan_out)}[family]
        is_normal = distribution == "normal"
        spread = sqrt(variance if is_normal else 3 * variance)
        return RandomFill(self.view, clock, stream_of(self.name), spread, is_normal)


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) <= 2:
        return shape[0], shape[-1]
    filters, channels, *window = shape
    return channels * prod(window), filters * prod(window)
