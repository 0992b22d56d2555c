"""Attention, positions and the pooling of sequences as ONNX operators."""

from functools import reduce
from math import inf
from operator import add

import numpy as np

from nntcli.config.values import Shape
from nntcli.exchange.onnx.exporting.builder import Value, joined
from nntcli.exchange.onnx.exporting.layers import Call, activate, exports, rms_normalized


def _attention_weights(call: Call, scores: Value) -> Value:
    if call.keys.causal_mask:
        mask = np.triu(np.full((call.shapes[0].height,) * 2, -inf), 1)
        # Import knows an export by its exact graph, so layers of several inputs keep their own.
        scores += scores.builder.shared(mask) if len(call.inputs) == 1 else mask
    return activate(scores, "softmax")


@exports("attention")
def _attention(call: Call) -> Value:
    scores = call.x @ call.inputs[-1].transpose(0, 1, 3, 2)
    scale = call.shapes[0].width ** -0.5 if call.keys.scaled_dot_product else 1
    return _attention_weights(call, scores * scale) @ call.inputs[1]


def _rotated(call: Call, heads: Value, length: int) -> Value:
    frequencies = np.array(call.keys.frequencies(call.keys.projected_key_dim), np.float32)
    angles = np.arange(length, dtype=np.float32)[:, None, None] * frequencies
    cos, sin = np.cos(angles), np.sin(angles)
    own, other = (heads.builder.shared(np.concatenate(h, 2)) for h in ((cos, cos), (-sin, sin)))
    return heads * own + joined(heads.parts(3, 2)[::-1], 3) * other


def _heads(call: Call, name: str, x: Value, shape: Shape) -> Value:
    """The query, key or value as [N, T, num_heads, width]."""
    keys = call.keys
    count = keys.num_heads if name == "query" else keys.num_key_value_heads
    heads = call.affine(x, f"{name}_fc_weight", f"{name}_fc_bias")
    heads = heads.reshape(0, shape.height, count, -1)
    if gamma := call.weights.get(f"{name}_gamma"):
        heads = rms_normalized(heads, gamma, keys.epsilon)
    if keys.rotary_base and name != "value":
        heads = _rotated(call, heads, shape.height)
    if count < keys.num_heads:
        groups = [head * count // keys.num_heads for head in range(keys.num_heads)]
        heads = heads.then("Gather", groups, axis=2)
    return heads


@exports("multi_head_attention")
def _multi_head_attention(call: Call) -> list[Value]:
    keys, length = call.keys, call.shapes[0].height
    query, key, values = (
        _heads(call, name, call.inputs[number], call.shapes[number])
        for name, number in keys.sources(len(call.inputs)).items()
    )
    products = query.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1)
    scores = reduce(add, call.inputs[3:], products * keys.scale(keys.projected_key_dim))
    weights = _attention_weights(call, scores)
    if call.inputs[3:]:  # a query that sees no key attends to nothing
        weights = weights.then("IsNaN").where(0, weights)
    heads = (weights @ values.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).reshape(0, 1, length, -1)
    output = call.affine(heads, "fc_weight", "fc_bias")
    if len(call.output_shapes) == 1:
        return [output]
    return [output, weights.then("ReduceMean", [1]) if keys.average_attention_weight else weights]


@exports("mol_attention")
def _mol_attention(call: Call) -> list[Value]:
    query, values, state, *lengths = call.inputs
    mixture = call.affine(query, "fc_w", "fc_bias").then("Tanh") @ call.weights["fc_proj_w"]
    (step, width, share), rows = mixture.parts(3, 3), np.arange(call.shapes[1].height)[:, None]
    centres, spread = step.then("Exp") + state, width.then("Exp") + 1e-8
    upper, lower = (((centres - (rows + edge)) / spread).then("Sigmoid") for edge in (0.5, 1.5))
    scores = ((upper - lower) * activate(share, "softmax")).then("ReduceSum", [3])
    if lengths:
        (length,) = lengths
        # The bits of an integer, read as a float, are that many times 2^-149.
        count = length.then("Less", 2.0**-126).where(length * 2.0**75 * 2.0**74, length)
        scores = count.then("Greater", rows).where(scores, 0)
    context = scores.transpose(0, 1, 3, 2) @ values
    return [context, centres] if len(call.output_shapes) > 1 else [context]


@exports("positional_encoding")
def _positional_encoding(call: Call) -> Value:
    (_, height, width), columns = call.shapes[0], np.arange(call.shapes[0].width)
    angles = np.arange(height)[:, None] / 10000 ** (columns // 2 * 2 / width)
    return call.x + np.where(columns % 2, np.cos(angles), np.sin(angles))


@exports("positional_embedding")
def _positional_embedding(call: Call) -> Value:
    return call.x + call.weights["positions"].slice(0, 0, call.shapes[0].height)


@exports("sequence_pooling")
def _sequence_pooling(call: Call) -> Value:
    if call.keys.pooling == "mean":
        return call.x.then("ReduceMean", [2])
    row = 0 if call.keys.pooling == "first" else call.shapes[0].height - 1
    return call.x.slice(2, row, row + 1)
