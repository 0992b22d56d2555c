"""What a layer sees of the graph: while shapes are settled, and while its ops are listed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nntcli.config.source import Section
from nntcli.config.values import Shape
from nntcli.errors import InputError
from nntcli.layers.weight import Initializer, Weight
from nntcli.ops.tensor import Layout, Role, View, new_tensor


@dataclass
class InitLayerContext:
    name: str
    section: Section
    inputs: list[Shape]
    used_outputs: int  # one past the highest output that another layer reads
    trainable: bool
    layout: Layout
    """Of all inputs, outputs and derivatives. The first input's, unless the layer sets another."""
    weights: dict[str, Weight] = field(default_factory=dict)
    settled: dict[str, object] = field(default_factory=dict)
    """The values in force for keys whose defaults depend on the input."""

    @property
    def input(self) -> Shape:
        return self.inputs[0]

    def request_weight(
        self,
        name: str,
        shape: Sequence[int],
        initializer: Initializer,
        *,
        layout: Layout | None = None,
        regularizer: float = 0.0,
        decay: float = 0.0,
        has_gradient: bool = True,
    ) -> None:
        """Weights are requested in the order that a .bin file holds them."""
        view = new_tensor(f"{self.name}:{name}", shape, Role.WEIGHT, layout)
        is_trained = self.trainable and has_gradient
        self.weights[name] = Weight(view, initializer, is_trained, regularizer, decay)

    def error(self, key: str, cause: str, hint: str = "") -> InputError:
        return self.section.error(key, cause, hint)


@dataclass
class RunLayerContext:
    """Views are B:C:H:W. Listing an op costs nothing: those whose results go unused are dropped."""

    name: str
    training: bool
    trainable: bool
    needs_derivative: bool
    inputs: list[View]
    stored_inputs: list[View]  # in whatever layout their own layers left them
    outputs: list[View]
    weights: dict[str, View]
    clock: View  # for random ops
    loss: View  # float64, which loss terms add to
    label: View | None = None
    input_grads: list[View] = field(default_factory=list)
    output_grads: list[View] = field(default_factory=list)
    gradients: dict[str, View] = field(default_factory=dict)
    _kept: dict[str, View] = field(default_factory=dict)

    @property
    def input(self) -> View:
        return self.inputs[0]

    @property
    def output(self) -> View:
        return self.outputs[0]

    @property
    def input_grad(self) -> View:
        return self.input_grads[0]

    @property
    def output_grad(self) -> View:
        return self.output_grads[0]

    def tensor(self, name: str, shape: Sequence[int], layout: Layout | None = None) -> View:
        """A tensor of the layer's own. Asking by the same name in a later phase gives it again."""
        if name not in self._kept:
            self._kept[name] = new_tensor(f"{self.name}:{name}", shape, Role.ACTIVATION, layout)
        return self._kept[name]


def rows_of(view: View) -> View:
    """A plain view as a matrix with a column for each position along W."""
    return view.reshape(-1, view.shape[-1])
