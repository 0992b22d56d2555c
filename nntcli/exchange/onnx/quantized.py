"""Quantized weights in an ONNX graph: integers and scales, which operators turn into float32."""

from math import prod
from pathlib import Path

import numpy as np
from onnx import GraphProto, TensorProto, numpy_helper

from nntcli.exchange.onnx.exporting.builder import Builder, Value, Versions
from nntcli.ops.dtypes import Q4_0, QINT8
from nntcli.weights.checkpoint import FileType
from nntcli.weights.quantized_tensors import SCALES_SUFFIX, parse_record, write_integers
from nntcli.weights.quantizing import Quantized, dequantize, from_nibbles
from nntcli.weights.values import Array, Arrays, ArrayValues

INTEGER_TYPES = {QINT8: TensorProto.INT8, Q4_0: TensorProto.INT4}
INT4_VERSIONS = Versions(opset=21, ir=10)


def add_weight(builder: Builder, name: str, weight: Array, kind: FileType) -> Value:
    """Quantizes the weight, and returns its dequantized value."""
    content = bytearray()
    scales = write_integers(content.extend, name, ArrayValues(weight), kind)
    builder.scope = name
    builder.initializers[name] = TensorProto(
        name=name, data_type=INTEGER_TYPES[kind.dtype], dims=weight.shape, raw_data=bytes(content)
    )
    integers = Value(builder, name)
    factors = builder.value(scales, name + SCALES_SUFFIX, scales.dtype.name)
    if kind.dtype is QINT8:
        # ONNX Runtime computes these two once, but would repeat a DequantizeLinear in every run.
        return integers.then("Cast", to=TensorProto.FLOAT) * factors
    builder.versions = INT4_VERSIONS
    factors = factors.then("Cast", to=TensorProto.FLOAT)
    return integers.then("DequantizeLinear", factors, axis=kind.axis, block_size=Q4_0.block_values)


def read_weights(graph: GraphProto, record: str, path: Path) -> tuple[Arrays, dict[str, FileType]]:
    """The initializers of an export, dequantized, and the types of those that were quantized."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    weights, types = {}, {}
    for name, (kind, shape) in parse_record(record, path).items():
        content = tensors.pop(name).raw_data
        integers = from_nibbles(content) if kind.dtype is Q4_0 else np.frombuffer(content, np.int8)
        scales = numpy_helper.to_array(tensors.pop(name + SCALES_SUFFIX))
        quantized = Quantized(integers[: prod(shape)].reshape(shape), scales)
        weights[name] = dequantize(quantized, kind.dtype, kind.axis)
        types[name] = kind
    return weights | {name: numpy_helper.to_array(each) for name, each in tensors.items()}, types
