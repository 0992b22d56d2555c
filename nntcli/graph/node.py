"""A LayerNode is a layer with a name and a place in the graph."""

from dataclasses import dataclass, field, replace
from typing import Literal

from nntcli.config.keys import Keys, choose
from nntcli.config.source import SPECIAL_SECTIONS, Section
from nntcli.config.values import NAME, Connection, Connections, Flag, Shape, Shapes, Text
from nntcli.errors import InputError, closest
from nntcli.layers import LAYER_TYPES
from nntcli.layers.activation import ActivationLayer, ActivationName
from nntcli.layers.layer import Layer
from nntcli.layers.weight import Weight
from nntcli.ops.tensor import PLAIN, Layout


class CommonKeys(Keys):
    """The keys that every layer takes."""

    input_layers: Connections = ()
    input_shape: Shapes = ()
    activation: ActivationName = "none"
    flatten: Flag = False
    trainable: Flag = True
    engine: Literal["cpu"] = "cpu"
    name: Text | None = None  # in an INI, the section's name wins


@dataclass(frozen=True, eq=False)
class LayerNode:
    name: str
    layer: Layer
    section: Section  # of the layer that caused it, if a rewrite inserted it
    inputs: tuple[Connection, ...]
    keys: CommonKeys = field(default_factory=CommonKeys)

    # Known once the graph is finalized.
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    layout: Layout = PLAIN
    weights: dict[str, Weight] = field(default_factory=dict)
    settled: dict[str, object] = field(default_factory=dict)
    needs_derivative: bool = False  # a trained layer lies upstream

    @property
    def trained_weights(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self.weights.items() if weight.is_trained}

    @property
    def runs_backward(self) -> bool:
        return self.needs_derivative or bool(self.trained_weights)


def create_node(section: Section) -> LayerNode:
    if not NAME.fullmatch(section.name):
        raise section.error("", "is not a valid layer name", "Use letters, digits and - _ . /")
    try:
        kind = choose(section, LAYER_TYPES, "layer type")
    except InputError:
        if special := closest(section.name, SPECIAL_SECTIONS, likeness=0.8):
            cause = "is neither a layer nor a special section"
            raise section.error("", cause, f"Did you mean [{special}]?") from None
        raise
    layer = kind.parse(section, others=("type", *CommonKeys.declared()), kind=kind.type)
    keys = CommonKeys.parse(section, others=("type", *kind.declared()))
    if isinstance(layer, ActivationLayer):
        keys = replace(keys, activation="none")
    return LayerNode(section.name, layer, section, keys.input_layers, keys)
