"""A layer's weights and their first values."""

from dataclasses import dataclass
from math import pi, prod
from typing import Literal

from nntcli.ops.dtypes import FLOAT16, FLOAT32, DType
from nntcli.ops.formula import cos, log, sqrt, value
from nntcli.ops.map import assign, noise
from nntcli.ops.op import Op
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

Precision = Literal["fp32", "fp16"]
DTYPES = {"fp32": FLOAT32, "fp16": FLOAT16}


@dataclass(frozen=True, eq=False)
class Weight:
    """As one layer uses it. Layers that share a weight have the same view."""

    view: View  # shaped as files hold it, but laid out as kernels want it
    initializer: Initializer
    is_trained: bool
    regularizer: float  # the loss gains regularizer / 2 * |weight|^2
    decay: float | None  # as the layer states it, if it does; `Optimizer` applies it
    default_decay: float | None  # in place of a missing `decay`, only where that replaces AdamW's
    clip_norm: float
    bin_dtype: DType

    @property
    def name(self) -> str:
        return self.view.tensor.name

    def initialize(self) -> Op:
        family, _, distribution = self.initializer.partition("_")
        if not distribution:
            return assign(self.view, float(family == "ones"))
        fan_in, fan_out = _fans(self.view.shape)
        variance = {"lecun": 1 / fan_in, "he": 2 / fan_in, "xavier": 2 / (fan_in + fan_out)}[family]
        u, v = (
            value(noise(self.name + mark, self.view.shape, self.view.memory_order))
            for mark in ("", "'")
        )
        if distribution == "uniform":
            return assign(self.view, (2 * u - 1) * (3 * variance) ** 0.5)
        return assign(self.view, sqrt(log(1 - u) * (-2 * variance)) * cos(v * pi))  # Box and Muller


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) <= 2:
        return shape[0], shape[-1]
    filters, channels, *window = shape
    return channels * prod(window), filters * prod(window)
