"""Describes a model as plain values, so that it can be written as either INI or YAML.

Backbones are expanded, and keys whose defaults differ between the formats are stated.
"""

from typing import Any, NamedTuple

from nntcli.config.ini import INI
from nntcli.config.keys import Keys
from nntcli.config.optimizers import name_of
from nntcli.config.source import Section
from nntcli.config.spec import ModelSpec
from nntcli.config.values import Connection
from nntcli.graph.adapters import numbered_targets
from nntcli.graph.checks import sharing_with_nobody
from nntcli.graph.decay import layer_decay_in_force
from nntcli.graph.network import NetworkGraph, compile_graph
from nntcli.graph.node import LayerNode, create_node
from nntcli.layers.recurrent import LstmLayer

Values = dict[str, Any]
"""A section's keys. For YAML only, a block may have `layers`, by name, and a layer a COMMENT."""

COMMENT = "#"


class Description(NamedTuple):
    special: dict[str, Values]  # the sections that are not layers
    layers: dict[str, Values]  # by name, in the order of the file


def describe(spec: ModelSpec) -> Description:
    graph = compile_graph(spec)
    optimizer = {"type": name_of(spec.optimizer), **spec.optimizer.unusual()}
    # Its default differs between INI and YAML, so it is stated wherever it has an effect.
    optimizer.pop("layer_decay", None)
    if layer_decay := layer_decay_in_force(spec):
        optimizer["layer_decay"] = layer_decay
    special = {
        "model": _model(spec, graph),
        "optimizer": optimizer,
        "learning_rate_scheduler": {"type": name_of(spec.schedule)} | spec.schedule.unusual(),
        **{
            name: _written(data.section, data.keys, data.scaling)
            for name, data in spec.data.items()
        },
    }
    layers = {
        section.name: _layer(create_node(section), graph.nodes.get(section.name))
        for section in spec.layers
    }
    # INI allows a `shared_from` that shares nothing, but YAML needs `weight_prefix` for that.
    for node in sharing_with_nobody(graph.nodes.values()):
        values = layers[node.section.name]
        values["weight_prefix"] = values.pop("shared_from")
    return Description(special, layers)


def _model(spec: ModelSpec, graph: NetworkGraph) -> Values:
    values = _written(spec.model_section, spec.model) | {"batch_size": spec.model.batch_size}
    if spec.origin:
        values["origin"] = spec.origin
    if targets := numbered_targets(graph.nodes.values(), spec):
        values["lora_targets"] = tuple(map(Connection, targets))
    if len(graph.inputs) > 1:
        values["input_layers"] = tuple(Connection(node.name) for node in graph.inputs)
    if len(graph.losses) > 1 and len(spec.model.label_layers) != 1:
        values["label_layers"] = tuple(Connection(node.name) for node in graph.losses)
    return values


def _layer(written: LayerNode, compiled: LayerNode | None) -> Values:
    """`compiled` is None for a last activation that a loss has replaced."""
    kind = written.layer.type
    in_force = written.layer.values() | (compiled.settled if compiled else {})
    values = {"type": kind} | _written(written.section, written.keys, written.layer)
    # The defaults of these keys differ between INI and YAML.
    differing = list(INI.defaults.get(kind, ()))
    if in_force.get("weight_regularizer") == "l2norm":
        differing += INI.defaults["*"]
    values |= {key: in_force[key] for key in differing}
    if isinstance(written.layer, LstmLayer) and not written.layer.has_reverse_summary:
        del values["reverse_summary"]  # it has no effect here
    if compiled and kind == "reshape":
        values["target_shape"] = compiled.output_shapes[0]
    if kind == "conv1d" and isinstance(values.get("padding"), tuple):
        values["padding"] = values["padding"][2:]
    return values


def _written(section: Section, *parsed: Keys) -> Values:
    """The keys that the file gives, in its order."""
    values = {key: value for keys in parsed for key, value in keys.values().items()}
    return {key: values[key] for key in section.entries if key in values}
