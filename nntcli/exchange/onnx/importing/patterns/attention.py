"""Self-attention, from the input of its projections to the output of its last one."""

from itertools import takewhile

import numpy as np

from nntcli.exchange.description import Values
from nntcli.exchange.onnx.importing.nodes import RESHAPING, SWAP_HEADS_AND_TIME, Node, Operand
from nntcli.exchange.onnx.importing.operators.registry import short
from nntcli.exchange.onnx.importing.patterns.graph import Graph, are_close, expect, fused
from nntcli.exchange.onnx.importing.patterns.heads import Heads, heads_of, own_projection
from nntcli.exchange.onnx.importing.patterns.layouts import Layout
from nntcli.exchange.onnx.importing.patterns.masks import softmax_scores, unguarded, unmasked
from nntcli.exchange.onnx.importing.patterns.movements import MOVING, traced
from nntcli.exchange.onnx.importing.patterns.projections import (
    Projection,
    before_reshaping,
    projection,
)
from nntcli.layers.multi_head_attention import PROJECTION_PREFIXES
from nntcli.weights.values import Arrays


def attention(graph: Graph, node: Node) -> list[Node]:
    output = node.outputs[0]
    last = projection(graph, node.given[0] if node.kind in RESHAPING else output)
    weighted_sum = _before_joining_heads(graph, last.input)
    batch, count, length, value_width = weighted_sum.outputs[0].sizes
    # With one position, neither a mask nor a rotation would show.
    expect(output.shape == (batch, length, last.weight.shape[1]) and length > 1)
    expect(len(last.weight) == count * value_width)

    masked = softmax_scores(graph, unguarded(graph, weighted_sum.given[0]))
    scaled, is_visible = unmasked(graph, masked)
    scores, scale = graph.unscaled(scaled)
    product = graph.match(scores, "MatMul")
    expect(scores.shape == (batch, count, length, length) and product.given[1].rank == 4)
    query, key, value = (heads_of(graph, each) for each in (*product.given, weighted_sum.given[1]))
    key = key._replace(layout=key.layout.transposed((0, 1, 3, 2)))
    expect(not (value.norm or value.rotary_keys) and value.scale == 1)

    key_width = product.given[0].sizes[-1]
    projections = {
        "query": own_projection(query, (batch, count, length, key_width)),
        "key": own_projection(key, (batch, count, length, key_width)),
        "value": own_projection(value, (batch, count, length, value_width)),
        "output": last,
    }
    x = _shared_input(graph, [query, key, value], batch, length)
    keys = _size_keys(projections, count, key_width, value_width)
    if not is_visible.all():
        expect((is_visible == np.tri(length, dtype=bool)).all())
        keys["causal_mask"] = True
    keys |= _score_keys(query, key, scale, key_width) | _bias_keys(projections)
    weights = _weights(projections)
    if query.norm and key.norm:
        weights |= {"query_gamma": query.norm.gamma, "key_gamma": key.norm.gamma}
    layer = fused("multi_head_attention", product, [x], output, keys=keys, weights=weights)
    return [layer._replace(module=_common_module(projections))]


def _before_joining_heads(graph: Graph, joined: Operand) -> Node:
    """Returns the MatMul whose output, [B, H, T, d], was moved to the order B, T, H, d."""
    operand = joined
    while node := graph.find(operand, *MOVING):
        operand = node.given[0]
    weighted_sum = graph.match(operand, "MatMul")
    expect(operand.rank == weighted_sum.given[1].rank == 4)
    expected = Layout.contiguous(operand.sizes).transposed(SWAP_HEADS_AND_TIME)
    expect(traced(graph, joined)[1].runs == expected.runs)
    return weighted_sum


def _shared_input(graph: Graph, all_heads: list[Heads], batch: int, length: int) -> Operand:
    shape = (batch, length, len(all_heads[0].projection.weight))
    x, *others = (before_reshaping(graph, each.projection.input, shape) for each in all_heads)
    expect(x.shape == shape and x.constant is None)
    expect(all(graph.are_same(x, other) for other in others))
    return x


def _size_keys(
    projections: dict[str, Projection], count: int, key_width: int, value_width: int
) -> Values:
    """Returns the numbers of heads, and the widths that are not the layer's defaults."""
    query, key, value, output = (each.weight.shape[1] for each in projections.values())
    groups, input_width = key // key_width, len(projections["query"].weight)
    expect(query == count * key_width and value == groups * value_width)
    keys = {"num_heads": count}
    if groups != count:
        keys["num_key_value_heads"] = groups
    if query != input_width:
        keys["projected_key_dim"] = key_width
    if value_width != key_width:
        keys["projected_value_dim"] = value_width
    if output != input_width:
        keys["output_shape"] = output
    return keys


def _score_keys(query: Heads, key: Heads, scale: float, key_width: int) -> Values:
    """Returns the keys for the rotation, the norm and the scale."""
    expect(query.rotary_keys == key.rotary_keys)
    keys = dict(query.rotary_keys or {})
    if query.norm or key.norm:
        expect(query.norm and key.norm and query.norm.epsilon == key.norm.epsilon > 0)
        assert query.norm
        keys |= {"query_key_norm": True, "epsilon": short(query.norm.epsilon)}
    scale *= query.scale * key.scale
    expect(scale > 0)
    if not are_close(scale, key_width**-0.5):
        keys["score_scale"] = float(f"{scale:.7g}")  # without the rounding errors of its factors
    return keys


def _bias_keys(projections: dict[str, Projection]) -> Values:
    if all(each.bias is None for each in projections.values()):
        return {"disable_bias": True}
    return {"disable_output_bias": True} if projections["output"].bias is None else {}


def _weights(projections: dict[str, Projection]) -> Arrays:
    """Each projection gets a bias, of zeros if it has none. The layer takes those it needs."""
    weights = {}
    for name, (_, weight, bias) in projections.items():
        prefix = PROJECTION_PREFIXES[name]
        weights[f"{prefix}fc_weight"] = weight
        weights[f"{prefix}fc_bias"] = np.zeros(weight.shape[1]) if bias is None else bias
    return weights


def _common_module(projections: dict[str, Projection]) -> str:
    paths = [each.node.module.split(".") for each in projections.values()]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared)
