"""Replaces each group of nodes that a pattern recognizes.

A pattern is given the last node of a group. It checks the group's structure and constants, and
returns the nodes that compute the same output. If a check fails, the nodes stay as they are.
"""

from collections.abc import Callable
from contextlib import suppress

from nntcli.exchange.onnx.importing.forms import UnmappableError
from nntcli.exchange.onnx.importing.nodes import RESHAPING, Node
from nntcli.exchange.onnx.importing.patterns.activations import activation
from nntcli.exchange.onnx.importing.patterns.attention import attention
from nntcli.exchange.onnx.importing.patterns.graph import Graph
from nntcli.exchange.onnx.importing.patterns.masks import masked_softmax
from nntcli.exchange.onnx.importing.patterns.movements import rearrangement
from nntcli.exchange.onnx.importing.patterns.norms import normalization
from nntcli.exchange.onnx.importing.patterns.projections import product_of_joined_rows
from nntcli.exchange.onnx.importing.patterns.spectrogram import log_mel
from nntcli.exchange.onnx.importing.patterns.texts import last_token, learned_positions, masked_mean

Pattern = Callable[[Graph, Node], list[Node]]

PATTERNS: dict[Pattern, tuple[str, ...]] = {
    attention: ("Add", "MatMul", "Gemm", "Reshape"),
    normalization: ("Add", "Mul", "Div"),
    activation: ("Mul", "Div"),
    learned_positions: ("Add",),
    last_token: ("Gather", "GatherND"),
    masked_mean: ("Div",),
    masked_softmax: ("Where", "Softmax"),
    product_of_joined_rows: ("Reshape",),
    log_mel: ("Log",),
    rearrangement: RESHAPING,
}
"""The patterns in the order in which they are tried, and the kinds of their last nodes."""


def rewritten(nodes: list[Node], outputs: list[str]) -> list[Node]:
    """Returns the nodes that compute the named outputs. Those that give constants are left out.

    It works from the outputs backwards, so the largest group wins, and the nodes inside it are
    dropped unless something else reads them.
    """
    graph, wanted, kept = Graph(nodes), set(outputs), []
    for node in reversed(nodes):
        is_wanted = any(output.name in wanted for output in node.outputs)
        if is_wanted and node.outputs[0].constant is None:
            for each in reversed(_replacement(graph, node)):
                wanted.update(operand.name for operand in each.given)
                kept.append(each)
    return kept[::-1]


def _replacement(graph: Graph, node: Node) -> list[Node]:
    for pattern, kinds in PATTERNS.items():
        if node.kind in kinds and graph.find(node.outputs[0], node.kind):
            with suppress(UnmappableError):
                if nodes := pattern(graph, node):
                    return nodes
    return [node]
