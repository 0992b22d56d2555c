"""Drops the nodes that no output needs."""

import numpy as np

from nntcli.exchange.onnx.importing.nodes import Node


def pruned(nodes: list[Node], outputs: list[str]) -> list[Node]:
    """Returns the nodes that the named outputs depend on, in their order."""
    concats = {node.outputs[0].name: node for node in nodes if node.kind == "Concat"}
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if any(output.name in wanted for output in node.outputs):
            if node.kind == "Gather" and (concat := concats.get(node.given[0].name)):
                node = _gathering_from_part(node, concat)
            wanted.update(each.name for each in node.given)
            kept.append(node)
    return kept[::-1]


def _gathering_from_part(gather: Node, concat: Node) -> Node:
    """Rewrites a Gather of one position of a Concat to read the right part directly.

    PyTorch's h_n concatenates the states of all recurrent layers, but a model usually picks only
    the last. After this rewrite, the others can be pruned.
    """
    whole, index = gather.given
    if whole.batch_axis is None or index.constant is None or index.constant.size != 1:
        return gather
    axis = concat.attributes["axis"] % whole.rank
    is_fixed = not (whole.on_sizes.axes[axis] or index.on_sizes.exists or index.on_batch.exists)
    is_alike = all(part.batch_axis == whole.batch_axis for part in concat.given)
    if not (is_fixed and is_alike) or axis != gather.attributes["axis"] % whole.rank:
        return gather
    position = index.constant.item()
    if position < 0:
        position += whole.sizes[axis]
    for part in concat.given:
        if 0 <= position < part.sizes[axis]:
            own_index = index._replace(constant=np.full_like(index.constant, position))
            return gather._replace(inputs=[part, own_index])
        position -= part.sizes[axis]
    return gather
