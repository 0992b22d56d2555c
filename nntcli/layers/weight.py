"""A weight of a layer, and the op that initializes it."""

from dataclasses import dataclass
from enum import Enum, auto
from math import pi, prod
from typing import Literal

from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, Q4_0, QINT8, DType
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
    "pytorch_uniform",
]

# The types that a model file can name. `model_tensor_type` in config/spec.py lists their pairs.
Precision = Literal["fp32", "fp16", "bf16"]
WeightType = Literal[Precision, "qint8", "q4_0"]
DTYPES = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16, "qint8": QINT8, "q4_0": Q4_0}

FROZEN_DTYPES = (BFLOAT16, QINT8, Q4_0)
"""A weight is stored in one of these only if the run never changes it."""


class Use(Enum):
    """How a layer reads a weight. That decides which of the FROZEN_DTYPES it can have."""

    EXACT = auto()  # none of them, as for a bias or a norm's statistics
    FACTOR = auto()  # in any product, so only bfloat16
    PACKABLE = auto()  # as a projection's matrix [inputs, outputs], or as ungrouped filters
    TABLE = auto()  # by looking up rows of [entries, width]


@dataclass(frozen=True, eq=False)
class Weight:
    """One layer's use of a weight. Layers that share the weight have the same view."""

    view: View  # has the shape that files use, and the memory order that kernels prefer
    initializer: Initializer
    is_trained: bool
    regularizer: float  # adds regularizer / 2 * |weight|^2 to the loss
    decay: float | None  # the layer's own weight decay, if it sets one; `Optimizer` applies it
    default_decay: float | None  # replaces AdamW's decay if `decay` is None; see `layer_decay`
    clip_norm: float
    bin_dtype: DType  # its type in NNTrainer's .bin files
    use: Use
    rate_factor: float | None = None  # the layer's `learning_rate_factor`, if it sets one
    has_gradient: bool = True  # if not, the layer may write it, as batch norm does its statistics
    stored: tuple[View, ...] = ()  # if `view` is packed, the tensors that hold its values
    squares: View | None = None  # if it is packed and regularized: |weight|^2, set when loading

    @property
    def name(self) -> str:
        return self.view.tensor.name

    @property
    def is_rounded(self) -> bool:
        """Whether the run holds it in one of the FROZEN_DTYPES. Its saves are still float32."""
        return self.view.tensor.dtype in FROZEN_DTYPES

    @property
    def is_packed(self) -> bool:
        return bool(self.stored)

    @property
    def views(self) -> tuple[View, ...]:
        """Those whose tensors hold its values."""
        return self.stored or (self.view,)

    def initialize(self) -> Op:
        if self.initializer == "ones":
            return assign(self.view, 1.0)
        if self.initializer in ("zeros", "none"):
            return assign(self.view, 0.0)
        family, distribution = self.initializer.split("_")
        fan_in, fan_out = _fans(self.view.shape)
        variance = {
            "lecun": 1 / fan_in,
            "he": 2 / fan_in,
            "xavier": 2 / (fan_in + fan_out),
            "pytorch": 1 / (3 * fan_in),
        }[family]
        shape, order = self.view.shape, self.view.memory_order
        uniform = value(noise(self.name, shape, order))
        if distribution == "uniform":
            return assign(self.view, (2 * uniform - 1) * (3 * variance) ** 0.5)
        # The Box-Muller transform makes a normal value from two independent uniform ones.
        angle = value(noise(f"{self.name}'", shape, order)) * pi
        return assign(self.view, sqrt(log(1 - uniform) * (-2 * variance)) * cos(angle))


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """The fan-in and the fan-out."""
    if len(shape) <= 2:
        return shape[0], shape[-1]
    if len(shape) == 3:  # a stack of matrices
        return shape[1], shape[2]
    filters, channels, *window = shape
    return channels * prod(window), filters * prod(window)
