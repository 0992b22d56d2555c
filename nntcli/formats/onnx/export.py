"""A whole model as an ONNX graph, with its preprocessing and a batch of any size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import TensorProto, ValueInfoProto, helper

from nntcli import __version__
from nntcli.config.values import Connection, Shape
from nntcli.data.scaling import Affine
from nntcli.errors import InputError
from nntcli.formats.checkpoint import Arrays
from nntcli.formats.onnx import export_sequences  # noqa: F401 (it registers its layers)
from nntcli.formats.onnx.builder import IR_VERSION, OPSET, Builder, Value
from nntcli.formats.onnx.export_layers import EXPORTERS, Call
from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import LayerNode

MOST_BYTES = 2**31 - 2**24  # of a protobuf


def to_onnx(
    graph: NetworkGraph,
    weights: Arrays,
    affines: Sequence[Affine | None],
    metadata: Mapping[str, str],
) -> onnx.ModelProto:
    """Each weight is an initializer with its own name and shape."""
    _check(graph, weights)
    builder, values = Builder(), dict[Connection, Value]()
    ports = [(n, k, shape) for n in graph.inputs for k, shape in enumerate(n.input_shapes)]
    inputs = [_port(str(Connection(node.name, k)), shape) for node, k, shape in ports]
    given: dict[LayerNode, list[Value]] = {node: [] for node in graph.inputs}
    for (node, _, shape), port, affine in zip(ports, inputs, affines, strict=True):
        builder.scope = f"{node.name}/preprocessing"
        given[node].append(_scaled(Value(builder, port.name), affine, shape))
    for node in graph.nodes.values():
        builder.scope = node.name
        own = {key: builder.value(weights[w.name], w.name) for key, w in node.weights.items()}
        sources = given.get(node) or [values[connection] for connection in node.inputs]
        results = _export(node, sources, own, Value(builder, inputs[0].name))
        values |= {Connection(node.name, k): value for k, value in enumerate(results)}
    outputs = []
    for end in graph.outputs:
        node = graph.nodes[end.layer]
        name = f"{Connection(node.section.name, end.output)}:output"
        builder.nodes.append(helper.make_node("Identity", [values[end].name], [name], name))
        outputs.append(_port(name, graph.shape_of(end)))
    model = helper.make_model(
        helper.make_graph(
            builder.nodes, "model", inputs, outputs, list(builder.initializers.values())
        ),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="nntcli",
        producer_version=__version__,
    )
    helper.set_model_props(model, dict(metadata))
    return model


def _check(graph: NetworkGraph, weights: Arrays) -> None:
    if others := [node for node in graph.nodes.values() if node.layer.type not in EXPORTERS]:
        names = ", ".join(f"[{node.name}] ({node.layer.type})" for node in others)
        raise InputError(others[0].section.origin, f"ONNX has no form for {names}")
    if 4 * sum(array.size for array in weights.values()) > MOST_BYTES:
        raise InputError("", "the weights take more than the 2 GiB that an ONNX file can hold")


def _export(
    node: LayerNode, inputs: list[Value], weights: dict[str, Value], first: Value
) -> list[Value]:
    keys = replace(node.layer, **node.settled)
    call = Call(keys, inputs, list(node.input_shapes), list(node.output_shapes), weights, first)
    if node.keys.distribute:
        rows, output_rows = (
            [s._replace(height=1) for s in each] for each in (call.shapes, call.output_shapes)
        )
        call = call._replace(
            inputs=[inputs[0].reshape(-1, *rows[0])], shapes=rows, output_shapes=output_rows
        )
    result = EXPORTERS[node.layer.type](call)
    results = result if isinstance(result, list) else [result]
    if node.keys.distribute:
        return [y.reshape(-1, *shape) for y, shape in zip(results, node.output_shapes, strict=True)]
    return results


def _scaled(x: Value, affine: Affine | None, shape: Shape) -> Value:
    """An affine has values for equal runs of a sample: the whole, its channels, or each value."""
    if affine is None:
        return x
    runs = affine.shape[1]
    if runs not in (1, shape.channels):
        affine = affine.repeat(shape.size // runs, axis=1)
    factor, offset = affine.reshape(2, *((runs, 1, 1) if runs in (1, shape.channels) else shape))
    return x.then("Mul", factor).then("Add", offset)


def _port(name: str, shape: Shape) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
