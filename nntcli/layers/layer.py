"""What a layer is: keys, shapes and weights, and the ops of each phase. It computes nothing."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from nntcli.config.keys import Keys
from nntcli.config.values import Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.ops.op import Op

LAYER_TYPES: dict[str, type["Layer"]] = {}

MANY = 2**31

SUMMARY = -1
"""In the place of a position axis: an output that stands for the whole sequence so far."""

Ops = Iterable[Op]


class Layer(Keys):
    """A subclass's fields are its keys, and its `names` register it as a layer type.

    Its docstring is its entry in the reference.
    """

    type: ClassVar[str]
    input_counts: ClassVar[range] = range(1, 2)
    passes_derivative: ClassVar[bool] = True

    def __init_subclass__(cls, names: str = "") -> None:
        super().__init_subclass__()
        if names:
            cls.type = names.split()[0]
            LAYER_TYPES.update(dict.fromkeys(names.split(), cls))

    def finalize(self, init: InitLayerContext) -> Shape | list[Shape]:
        """Check the inputs, request weights and a layout, and return the output shapes."""
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        """Write the outputs, and do not read them."""
        raise NotImplementedError

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        """Write each of `run.gradients`. By default, this is derived from the forward ops."""
        return run.derived_backward[0]

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        """Write the inputs' derivatives, likewise. The weights have not been updated yet."""
        return run.derived_backward[1]

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        """The axes along which an output depends on more than the inputs at its own place."""
        return 1, 2, 3

    def mixes_samples(self, trainable: bool) -> bool:
        """Whether in training a sample's result depends on the others, so a batch must be whole."""
        return False

    def increment(self, init: InitLayerContext) -> int | None:
        """Prepare for inputs that are a few positions of a sequence, or refuse to.

        Returns the axis along which the outputs have those positions, or SUMMARY.
        """
        pairs = zip(init.inputs, init.position_axes, strict=True)
        if 2 in self.mixed_axes(init) or not all(
            a == 2 or (not a and s.height == 1) for s, a in pairs
        ):
            raise init.cannot_increment(f"{self.type} combines different positions")
        return 2
