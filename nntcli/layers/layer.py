"""The base class of layers. A layer declares keys, shapes, weights and ops, but runs nothing."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from nntcli.config.keys import Keys
from nntcli.config.values import Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.ops.op import Op

LAYER_TYPES: dict[str, type["Layer"]] = {}

MANY = 2**31
"""The end of `input_counts` for a layer that takes any number of inputs."""

SUMMARY = -1
"""Used instead of a position axis, for an output that summarizes the whole sequence so far."""

Ops = Iterable[Op]


class Layer(Keys):
    """A subclass's fields are its keys, and its `names` register it as a layer type.

    Its docstring is its entry in the reference.
    """

    type: ClassVar[str]
    input_counts: ClassVar[range] = range(1, 2)
    passes_derivative: ClassVar[bool] = True  # if not, no trained layer may come before it

    def __init_subclass__(cls, names: str = "") -> None:
        super().__init_subclass__()
        if names:
            cls.type = names.split()[0]
            LAYER_TYPES.update(dict.fromkeys(names.split(), cls))

    def finalize(self, init: InitLayerContext) -> Shape | list[Shape]:
        """Check the inputs, request weights and a layout, and return the output shapes."""
        return init.input

    def forward(self, run: RunLayerContext) -> Ops:
        """The ops that write the outputs. They must not read the outputs."""
        raise NotImplementedError

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        """The ops that write `run.gradients`. By default they are derived from the forward ops."""
        return run.derived_backward[0]

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        """The ops that write `run.input_grads`, also derived by default.

        They run before the weights are updated.
        """
        return run.derived_backward[1]

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        """The axes along which an output value depends on inputs at other indices.

        C is 1, H is 2 and W is 3. By default, a layer that mixes H cannot run incrementally.
        """
        return 1, 2, 3

    def mixes_samples(self, trainable: bool) -> bool:
        """Whether samples affect each other in training, so that a batch cannot be split."""
        return False

    def increment(self, init: InitLayerContext) -> int | None:
        """Prepare for incremental inference, which feeds a sequence a few positions at a time.

        Returns the axis along which the outputs have those positions, or SUMMARY. A layer that
        cannot run this way raises an error.
        """
        if not self._works_row_by_row(init):
            raise init.cannot_increment(f"{self.type} combines different positions")
        return 2

    def pack(self, init: InitLayerContext) -> int | None:
        """Accept `Packed` sequences. It is called before `finalize`.

        Returns the axis along which the outputs have their positions. A layer that pools them
        returns SUMMARY, and its outputs have a sample for each slot. A layer that would let one
        sequence see another raises an error.
        """
        if not self._works_row_by_row(init):
            raise init.cannot_pack(f"{self.type} depends on the length or combines positions")
        return 2

    def _works_row_by_row(self, init: InitLayerContext) -> bool:
        # Each input must have its positions along H, or be one row that serves all positions.
        inputs_fit = all(
            axis == 2 or (not axis and shape.height == 1)
            for shape, axis in zip(init.inputs, init.position_axes, strict=True)
        )
        return inputs_fit and 2 not in self.mixed_axes(init)
