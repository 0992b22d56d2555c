"""Describes a graph's inputs, labels and outputs, for the code that opens and writes data."""

from nntcli.config.spec import ModelSpec
from nntcli.config.values import Connection
from nntcli.data.ports import Head, Port
from nntcli.graph.indices import input_dtype
from nntcli.graph.limits import input_limits
from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import LayerNode
from nntcli.layers.convolution import Conv2dTranspose, Convolution
from nntcli.layers.dense import FullyConnected
from nntcli.layers.ensemble import EnsembleDense, EnsembleMean
from nntcli.layers.loss import Labelled, MeanSquaredError
from nntcli.layers.shapes import Reshaping
from nntcli.layers.spectrogram import LogMel
from nntcli.ops.dtypes import INT32

KEEPING_UNITS = (Labelled, Reshaping, EnsembleMean)
"""The layers whose outputs are in the same units as their inputs."""


def input_ports(graph: NetworkGraph) -> list[Port]:
    places = [(node, n) for node in graph.inputs for n in range(len(node.input_shapes))]
    return [
        Port(
            node.name,
            node.input_shapes[number],
            limits,
            takes_integers=input_dtype(node, number) is INT32,
            sample_rate=_sample_rate(graph, node),
        )
        for (node, number), limits in zip(places, input_limits(graph), strict=True)
    ]


def output_ports(graph: NetworkGraph, spec: ModelSpec) -> list[Port]:
    return [
        Port(end.layer, graph.shape_of(end), head=_head_of(graph, spec, end))
        for end in graph.outputs
    ]


def label_ports(graph: NetworkGraph, spec: ModelSpec) -> list[Port]:
    return [
        Port(
            node.section.name,
            node.output_shapes[0],
            function=node.function,
            is_probability=node.layer.labels_are_probabilities,
            head=_head_of(graph, spec, Connection(node.name)),
            unread=_unread(graph, spec, node),
            takes_integers=node.layer.takes_class_numbers,
            is_per_token=node.name in graph.per_token_losses,
        )
        for node in graph.losses
        if isinstance(node.layer, Labelled)
    ]


def _sample_rate(graph: NetworkGraph, first: LayerNode) -> int:
    """That of the first log_mel layer that an input reaches, or 0 if there is none."""
    reached = {first.name}
    for node in graph.nodes.values():
        if node is first or any(source.layer in reached for source in node.inputs):
            if isinstance(node.layer, LogMel):
                return node.layer.sample_rate
            reached.add(node.name)
    return 0


def _unread(graph: NetworkGraph, spec: ModelSpec, loss: LayerNode) -> str:
    """For an error message: names an output that is probably one only because nothing reads it.

    It is empty for the last layer, a loss layer or a listed label, which are meant as outputs.
    """
    section = loss.section
    is_written = section.type == loss.layer.type
    if is_written or spec.model.label_layers or section is spec.layers[-1]:
        return ""
    if len(graph.losses) == 1:
        return ""
    name = f"[{section.name}]"
    return f"the backbone that ends in {name}" if section.backbone else name


def _head_of(graph: NetworkGraph, spec: ModelSpec, end: Connection) -> Head | None:
    """Finds the `Head` of an output, going back through layers that change no value."""
    node = graph.nodes[end.layer]
    is_squared_error = spec.model.loss == "mse"
    if isinstance(node.layer, Labelled):
        is_squared_error = isinstance(node.layer, MeanSquaredError)
    while isinstance(node.layer, KEEPING_UNITS) and node.inputs and node.function == "none":
        node = graph.nodes[node.inputs[0].layer]
    may_standardize = is_squared_error and bool(node.trained_weights)
    if isinstance(node.layer, FullyConnected | EnsembleDense):
        return Head(node.name, "column", may_standardize)
    if isinstance(node.layer, Convolution | Conv2dTranspose):
        return Head(node.name, "channel", may_standardize)
    if node.layer.type in ("add", "addition"):  # a forecast may add a change to the last value
        is_forecast = any(data.keys.steps for data in spec.data.values())
        return Head(node.name, "column", is_squared_error and is_forecast)
    return None
