"""What a layer is: keys, shapes and weights, and the ops of each phase. It computes nothing."""

from collections.abc import Iterable
from typing import ClassVar

from nntcli.config.keys import Keys
from nntcli.config.values import Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.ops.op import Op

LAYER_TYPES: dict[str, type["Layer"]] = {}

MANY = 2**31

Ops = Iterable[Op]


class Layer(Keys):
    """A subclass's fields are its keys, and its `names` register it as a layer type."""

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
        """Write the outputs."""
        raise NotImplementedError

    def calc_gradient(self, run: RunLayerContext) -> Ops:
        """Write the gradient of each trained weight."""
        return ()

    def calc_derivative(self, run: RunLayerContext) -> Ops:
        """Write the derivative of each input. The weights have not been updated yet."""
        raise NotImplementedError
