"""A whole model as an ONNX graph, with its preprocessing and a batch of any size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import TensorProto, ValueInfoProto, helper

from nntcli import __version__
from nntcli.config.values import Connection, Shape
from nntcli.data.scaling import Affine, inverse, needs_doubles
from nntcli.errors import InputError
from nntcli.exchange.onnx.exporting import attention, sequences, spectrogram  # noqa: F401 (they register their layers)
from nntcli.exchange.onnx.exporting.builder import Builder, Value
from nntcli.exchange.onnx.exporting.layers import EXPORTERS, Call
from nntcli.exchange.onnx.quantized import add_weight
from nntcli.graph.network import NetworkGraph
from nntcli.graph.node import LayerNode
from nntcli.ops.dtypes import FLOAT32
from nntcli.weights.checkpoint import FileType
from nntcli.weights.quantized_tensors import Record, record_text
from nntcli.weights.safetensors import QUANTIZED_KEY
from nntcli.weights.values import Arrays

MAX_FILE_BYTES = 2**31 - 2**24  # a protobuf holds 2 GiB, and the graph needs some of it


def to_onnx(
    graph: NetworkGraph,
    weights: Arrays,
    types: Mapping[str, FileType],
    affines: Sequence[Affine | None],
    label_affines: Sequence[Affine | None],
    metadata: Mapping[str, str],
) -> onnx.ModelProto:
    """Each weight is an initializer with its own name and shape, in float32 unless quantized."""
    record = {
        name: (kind, weights[name].shape)
        for name, kind in sorted(types.items())
        if kind.dtype.is_quantized
    }
    _check(graph, weights, record)
    builder, values = Builder(), dict[Connection, Value]()
    ports = [(n, k, shape) for n in graph.inputs for k, shape in enumerate(n.input_shapes)]
    inputs = [
        _port(str(Connection(node.name, k)), shape, needs_doubles(affine))
        for (node, k, shape), affine in zip(ports, affines, strict=True)
    ]
    given: dict[LayerNode, list[Value]] = {node: [] for node in graph.inputs}
    for (node, _, shape), port, affine in zip(ports, inputs, affines, strict=True):
        builder.scope = f"{node.name}/preprocessing"
        is_double = needs_doubles(affine)
        x = _scaled(Value(builder, port.name), affine, shape, is_double)
        given[node].append(x.then("Cast", to=TensorProto.FLOAT) if is_double else x)
    dequantized = {name: add_weight(builder, name, weights[name], types[name]) for name in record}
    for node in graph.nodes.values():
        builder.scope = node.name
        own = {
            key: dequantized.get(w.name) or builder.value(weights[w.name], w.name)
            for key, w in node.weights.items()
        }
        sources = given.get(node) or [values[connection] for connection in node.inputs]
        results = _export_layer(node, sources, own, Value(builder, inputs[0].name))
        values |= {Connection(node.name, k): value for k, value in enumerate(results)}
    outputs = []
    for end, affine in zip(graph.outputs, label_affines, strict=True):
        node, shape, is_double = graph.nodes[end.layer], graph.shape_of(end), needs_doubles(affine)
        builder.scope = f"{node.name}/postprocessing"
        y = values[end].then("Cast", to=TensorProto.DOUBLE) if is_double else values[end]
        y = _scaled(y, inverse(affine), shape, is_double)
        name = f"{Connection(node.section.name, end.output)}:output"
        builder.nodes.append(helper.make_node("Identity", [y.name], [name], name))
        outputs.append(_port(name, shape, is_double))
    model = helper.make_model(
        helper.make_graph(
            builder.nodes, "model", inputs, outputs, list(builder.initializers.values())
        ),
        ir_version=builder.versions.ir,
        opset_imports=[helper.make_opsetid("", builder.versions.opset)],
        producer_name="nntcli",
        producer_version=__version__,
    )
    notes = {QUANTIZED_KEY: record_text(record)} if record else {}
    helper.set_model_props(model, {**metadata, **notes})
    return model


def _check(graph: NetworkGraph, weights: Arrays, record: Record) -> None:
    if others := [node for node in graph.nodes.values() if node.layer.type not in EXPORTERS]:
        names = ", ".join(f"[{node.name}] ({node.layer.type})" for node in others)
        raise InputError(others[0].section.origin, f"ONNX has no form for {names}")
    dtypes = dict.fromkeys(weights, FLOAT32) | {n: kind.dtype for n, (kind, _) in record.items()}
    if sum(dtypes[name].bytes_of(array.size) for name, array in weights.items()) > MAX_FILE_BYTES:
        raise InputError("", "the weights take more than the 2 GiB that an ONNX file can hold")


def _export_layer(
    node: LayerNode, inputs: list[Value], weights: dict[str, Value], first_input: Value
) -> list[Value]:
    keys = replace(node.layer, **node.settled)
    call = Call(
        keys, inputs, list(node.input_shapes), list(node.output_shapes), weights, first_input
    )
    if node.keys.distribute:
        rows = [shape._replace(height=1) for shape in call.shapes]
        output_rows = [shape._replace(height=1) for shape in call.output_shapes]
        call = call._replace(
            inputs=[inputs[0].reshape(-1, *rows[0])], shapes=rows, output_shapes=output_rows
        )
    result = EXPORTERS[node.layer.type](call)
    results = result if isinstance(result, list) else [result]
    if node.keys.distribute:
        return [y.reshape(-1, *shape) for y, shape in zip(results, node.output_shapes, strict=True)]
    return results


def _scaled(x: Value, affine: Affine | None, shape: Shape, is_double: bool) -> Value:
    """`affine` has a factor and an offset for each of some equal, consecutive parts of a sample."""
    if affine is None:
        return x
    parts = affine.shape[1]
    if parts in (1, shape.channels):
        factor, offset = affine.reshape(2, parts, 1, 1)
    else:
        factor, offset = affine.repeat(shape.size // parts, axis=1).reshape(2, *shape)
    dtype, constant = "float64" if is_double else "float32", x.builder.value
    return x.then("Mul", constant(factor, dtype=dtype)).then("Add", constant(offset, dtype=dtype))


def _port(name: str, shape: Shape, is_double: bool) -> ValueInfoProto:
    kind = TensorProto.DOUBLE if is_double else TensorProto.FLOAT
    return helper.make_tensor_value_info(name, kind, ["batch", *shape])
