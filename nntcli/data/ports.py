"""A model's inputs and labels, as the code that opens data sees them."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.config.values import Shape


class Head(NamedTuple):
    """A dense layer, convolution or sum whose results are an output, with no activation after."""

    layer: str
    units: Literal["column", "channel"]  # the axis along which its units lie
    may_standardize: bool = False  # it is trained by squared error, so labels may be rescaled


class Port(NamedTuple):
    """An input or a label."""

    layer: str
    shape: Shape
    limits: NDArray[np.float64] | None = None
    """For each value of an input: an index's upper bound, infinity for a mask, or else NaN."""
    function: str = "none"  # the last activation before the prediction, for a label
    is_probability: bool = False  # whether the loss needs labels from 0 to 1
    head: Head | None = None  # of a label or an output
    unread: str = ""
    """The name of the layer or backbone, if it is an output only because no layer reads it."""
    takes_integers: bool = False
    """Whether the model gets it as int32: an input of indices, or a label's class numbers."""
    is_per_token: bool = False  # whether it is a language model's label
    sample_rate: int = 0  # of an input that takes sound

    @property
    def unread_hint(self) -> str:
        """A hint for labels that do not fit a layer which may have been left unconnected."""
        if not self.unread:
            return ""
        return (
            f"No layer reads {self.unread}, so it is an output of the model. Name '{self.layer}' "
            "in another layer's 'input_layers', remove it, or give it labels that fit."
        )

    @property
    def has_classes(self) -> bool:
        return self.function == "softmax" or (self.function == "sigmoid" and self.is_probability)

    @property
    def takes_classes(self) -> bool:
        """Whether its labels may be class numbers, whatever the loss."""
        return self.function in ("softmax", "sigmoid")

    @property
    def compact_size(self) -> int:
        """The values in a sample's label, if it holds class numbers where it may."""
        return self.shape.size // self.shape.width if self.takes_classes else self.shape.size

    def are_class_numbers(self, size: int) -> bool:
        """Whether a label of that many values has one for each row along W, not for each class."""
        return size == self.compact_size < self.shape.size

    @property
    def class_count(self) -> int:
        """A single unit counts as two classes."""
        return max(self.shape.width, 2)


class Ports(NamedTuple):
    inputs: list[Port]
    labels: list[Port]
    shares_label: bool = False  # a raw record has one label, which feeds every loss
    tokenizer: Path | None = None  # its folder, if the model reads text
    tokenizer_threads: int = 1

    @property
    def vocabulary(self) -> int:
        """The tokens that the model has, or 0 unless its only input is token numbers."""
        (port, *others), limits = self.inputs, self.inputs[0].limits
        if others or limits is None or not (port.takes_integers and np.isfinite(limits).all()):
            return 0
        return int(limits.min())

    @property
    def predicts_tokens(self) -> bool:
        """Whether it is a language model, which gives a score for every token at each position."""
        if not (self.vocabulary and self.labels):
            return False
        output = self.labels[0]
        is_by_position = output.shape.height == self.inputs[0].shape.size
        return is_by_position and (output.takes_classes or output.shape.width >= self.vocabulary)

    @property
    def record_sizes(self) -> list[int]:
        labels = self.labels[:1] if self.shares_label else self.labels
        return [port.shape.size for port in self.inputs + labels]
