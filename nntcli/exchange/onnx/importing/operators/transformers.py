"""Converts the nodes that stand for recognized parts of a transformer. See `patterns/`."""

from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import require
from nntcli.exchange.onnx.importing.nodes import Node, Operand
from nntcli.exchange.onnx.importing.operators.registry import imports


@imports("multi_head_attention")
def _attention(draft: Draft, node: Node, x: Operand) -> None:
    require(x.batch_axis == 0, "along the batch")
    weights, keys = node.attributes["weights"], node.attributes["keys"]
    draft.add_output_layer(node, node.kind, [draft.layer_of(x)], weights, **keys)


@imports("positional_embedding")
def _positions(draft: Draft, node: Node, x: Operand) -> None:
    require(x.batch_axis == 0, "along the batch")
    length = len(node.attributes["positions"])
    draft.add_output_layer(
        node, node.kind, [draft.layer_of(x)], node.attributes, max_timestep=length
    )
