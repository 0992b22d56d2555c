"""A LayerNode is a layer with a name and inputs, created from a section of the model file."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from nntcli.config.ini import INI
from nntcli.config.keys import Keys
from nntcli.config.mistakes import Mistakes
from nntcli.config.optimizers import SCHEDULES
from nntcli.config.source import SUGGESTED_SECTIONS, Section, normalized_name, special_name
from nntcli.config.suggestions import suggest
from nntcli.config.unsupported import refuse_unsupported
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
from nntcli.layers.activation import ActivationLayer, ActivationName
from nntcli.layers.layer import LAYER_TYPES, Layer
from nntcli.layers.projection import ProjectingLayer, Projection
from nntcli.layers.weight import Weight, WeightType
from nntcli.ops.dtypes import FLOAT32, DType
from nntcli.ops.tensor import PLAIN, Layout, View
from nntcli.wording import closest


class CommonKeys(Keys):
    """The keys that every layer takes."""

    input_layers: Connections = ()
    """The layers that this one reads; by default, the one before it. `name(1)` is the second output
    of `name`."""
    input_shape: Shapes = ()
    """The shape of one sample. Without `input_layers`, it makes the layer an input of the model."""
    activation: ActivationName = "none"
    """A function that is applied to the layer's output."""
    flatten: Flag = False
    """Whether to flatten the output to 1:1:N, after any activation."""
    trainable: Flag = True
    """If false, training changes neither the layer's weights nor its statistics."""
    learning_rate_factor: NonNegative | None = None
    """Multiplies the learning rate of the layer's weights, and so AdamW's decay too. A shared
    weight takes the first factor that its layers state."""
    distribute: Flag = False
    """Whether to treat each row of a 1:H:W input as a sample of its own. A loss after such a layer
    is summed over the rows."""
    shared_from: Text | None = None
    """Use the weights of the layer with this name, or of other layers that give the same value.
    Their gradients are summed, and they are updated once."""
    weight_prefix: Text | None = None
    """Name the layer's weights `VALUE:...`, whether or not another layer uses them."""
    clip_grad_by_norm: NonNegative = 0.0
    """The largest norm that the gradients of all layers with this key may have together. Larger
    ones are scaled down. 0 turns that off."""
    packed: Flag = True
    """If false, the layer's weights have the type of the activations."""
    weight_dtype: WeightType | None = None
    """The type of the layer's weights; by default, the one in `model_tensor_type`."""
    engine: Literal["cpu"] = "cpu"
    """What the layer runs on. It exists for NNTrainer's files, and only `cpu` is accepted."""


# NNTrainer's files may have these keys. They affect no result, so they are accepted and ignored.
INERT_KEYS = ("name", "print", "loss_scale", "inplace", "inplace_direction")


@dataclass(frozen=True, eq=False)
class LayerNode:
    name: str
    layer: Layer
    section: Section  # for a node that a realizer inserted, that of the layer it was inserted for
    inputs: tuple[Connection, ...]
    keys: CommonKeys = field(default_factory=CommonKeys)

    # Known once the graph is finalized.
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    layout: Layout = PLAIN
    input_layout: Layout = PLAIN
    dtype: DType = FLOAT32  # of the outputs
    weight_type: DType = FLOAT32  # as the model file names it; see graph/precision.py
    precision: DType = FLOAT32  # that the factors of its products may be rounded to
    function: str = "none"  # the last activation function that was applied to the outputs
    position_axis: int | None = None  # of the outputs, in incremental inference or if `Packed`
    takes_packed: bool = False  # whether the layer sees its inputs as `Packed` sequences
    caches: dict[str, View] = field(default_factory=dict)
    limits: dict[int, float] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    settled: dict[str, object] = field(default_factory=dict)  # defaults that depend on the input
    depends_on_data: bool = True  # if not, its outputs are made from weights alone
    needs_derivative: bool = False  # whether a trained layer comes before it

    @property
    def reads_previous(self) -> bool:
        """Whether the file gives it no input, so that it reads the layer before it."""
        return not (self.inputs or self.keys.input_shape or 0 in self.layer.input_counts)

    @property
    def weight_scope(self) -> str:
        """The prefix of its weights' names."""
        return normalized_name(self.keys.shared_from or self.keys.weight_prefix or self.name)

    @property
    def projections(self) -> Collection[Projection]:
        return self.layer.projections.values() if isinstance(self.layer, ProjectingLayer) else ()

    @property
    def has_adapters(self) -> bool:
        return any(projection.adapter for projection in self.projections)

    @property
    def trained_weights(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self.weights.items() if weight.is_trained}

    @property
    def runs_backward(self) -> bool:
        return self.needs_derivative or bool(self.trained_weights)


def create_node(section: Section) -> LayerNode:
    """Reports every mistake in the section's own keys."""
    with Mistakes() as mistakes:
        if not NAME.fullmatch(section.name):
            hint = "Use letters, digits and - _ . /"
            mistakes.add(section.error("", "is not a valid layer name", hint))
        kind = _layer_type(section, mistakes)
        if section.type not in LAYER_TYPES:
            # The keys are checked against the type that was probably meant. A missing key is
            # not reported, because the hint about the type may already name it.
            section = replace(section, is_partial=True)
        if kind:
            with mistakes.collecting():
                others = ("type", *CommonKeys.declared(), *_name_key(section))
                layer = kind.parse(section, others, kind.type, inert=INERT_KEYS)
        keys = CommonKeys.parse(section, others=section.entries)
        if keys.shared_from and keys.weight_prefix:
            cause = "'shared_from' and 'weight_prefix' both name its weights"
            raise section.error("weight_prefix", cause, "Remove one of them.")
    if isinstance(layer, ActivationLayer):
        keys = replace(keys, activation="none")
    return LayerNode(section.name, layer, section, keys.input_layers, keys)


def _name_key(section: Section) -> tuple[str, ...]:
    """In an INI, the section's header is the name, and the key has no effect."""
    return () if section.dialect is INI else ("name",)


def _layer_type(section: Section, mistakes: Mistakes) -> type[Layer] | None:
    """The section's layer class. An unknown type is reported, and gives the likeliest class."""
    refuse_unsupported(section, "type")
    if section.type and section.type not in LAYER_TYPES:
        _load_plug_in(section)
    if section.type in LAYER_TYPES:
        return LAYER_TYPES[section.type]
    meant, hint = suggest("layer type", section.type, LAYER_TYPES, section.dialect)
    if section.dialect is INI and (not meant or section.type in SCHEDULES):
        _refuse_misnamed_section(section)
    if section.type:
        mistakes.add(section.error("type", f"unknown layer type '{section.type[:80]}'", hint))
        return LAYER_TYPES[meant] if meant else None
    for key in section.entries:
        if needed := closest(key, ("type", "backbone")):
            raise section.error(key, f"unknown key '{key}'", f"Did you mean '{needed}'?")
    mistakes.add(section.error("type", "needs 'type'", hint))
    return None


def _refuse_misnamed_section(section: Section) -> None:
    """In an INI, a special section with a wrong name is read as a layer."""
    if meant := suggest("section", section.name, SUGGESTED_SECTIONS, INI).name:
        cause = "is neither a layer nor a special section"
        raise section.error("", cause, f"Did you mean [{special_name(meant)}]?")


def _load_plug_in(section: Section) -> None:
    """Imports the section's layer type from an installed package, which registers it."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="nntcli.layers", name=section.type):
        try:
            entry.load()
        except (ImportError, AttributeError) as error:
            raise section.error("type", f"cannot load {entry.value}: {error}") from None
