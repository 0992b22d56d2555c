"""A LayerNode is a layer with a name and a place in the graph."""

from dataclasses import dataclass, field, replace
from typing import Literal

from nntcli.config.keys import Keys, choose
from nntcli.config.source import SPECIAL_SECTIONS, Section
from nntcli.config.values import (
    NAME,
    Connection,
    Connections,
    Flag,
    NonNegative,
    Shape,
    Shapes,
    Text,
)
from nntcli.errors import InputError
from nntcli.layers.activation import ActivationLayer, ActivationName
from nntcli.layers.layer import LAYER_TYPES, Layer
from nntcli.layers.weight import Precision, Weight
from nntcli.ops.tensor import PLAIN, Layout, View
from nntcli.wording import closest


class CommonKeys(Keys):
    """The keys that every layer takes."""

    input_layers: Connections = ()
    input_shape: Shapes = ()
    activation: ActivationName = "none"
    flatten: Flag = False
    trainable: Flag = True
    distribute: Flag = False
    shared_from: Text | None = None
    clip_grad_by_norm: NonNegative = 0.0
    packed: Flag = True
    weight_dtype: Precision | None = None
    engine: Literal["cpu"] = "cpu"


# NNTrainer's files may have these. They change no result there, and memory is planned here.
INERT_KEYS = ("name", "print", "loss_scale", "inplace", "inplace_direction")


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
    input_layout: Layout = PLAIN
    dtype: str = "float32"  # of the outputs
    function: str = "none"  # the activation that they went through last
    position_axis: int | None = None  # along which they are part of a sequence, in increments
    caches: dict[str, View] = field(default_factory=dict)
    limits: dict[int, float] = field(default_factory=dict)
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
    if section.type and section.type not in LAYER_TYPES:
        _load_plug_in(section)
    try:
        kind = choose(section, LAYER_TYPES, "layer type")
    except InputError:
        if special := closest(section.name, SPECIAL_SECTIONS, likeness=0.8):
            cause = "is neither a layer nor a special section"
            raise section.error("", cause, f"Did you mean [{special}]?") from None
        raise
    layer = kind.parse(
        section, others=("type", *INERT_KEYS, *CommonKeys.declared()), kind=kind.type
    )
    keys = CommonKeys.parse(section, others=("type", *INERT_KEYS, *kind.declared()))
    if isinstance(layer, ActivationLayer):
        keys = replace(keys, activation="none")
    return LayerNode(section.name, layer, section, keys.input_layers, keys)


def _load_plug_in(section: Section) -> None:
    """Importing its class registers it."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="nntcli.layers", name=section.type):
        try:
            entry.load()
        except (ImportError, AttributeError) as error:
            raise section.error("type", f"cannot load {entry.value}: {error}") from None
