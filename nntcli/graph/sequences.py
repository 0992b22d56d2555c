"""Follows `Packed` sequences through a graph, and refuses the layers that would mix them.

Up to the pooling, a step has one sample, whose rows are the positions of all its sequences. After
it, each slot is a sample, so the layers there need to know nothing of sequences.
"""

from nntcli.graph.node import LayerNode
from nntcli.layers.arithmetic import ElementWise
from nntcli.layers.context import InitLayerContext
from nntcli.layers.layer import SUMMARY


def accept_packed(node: LayerNode, init: InitLayerContext, slots: int) -> int | None:
    """The outputs' axis of positions, SUMMARY if they are pooled, or None if they are constant."""
    layer, axes = node.layer, set(init.position_axes)
    if axes == {None}:
        return None
    if layer.mixes_samples(node.keys.trainable):
        hint = "Use layer_normalization, or freeze it."
        raise init.cannot_pack(f"{layer.type} would learn from a batch's unused places", hint)
    if SUMMARY in axes:
        # A constant has one sample, which only an elementwise layer repeats for each slot.
        if axes - {SUMMARY, None} or (None in axes and not isinstance(layer, ElementWise)):
            raise init.cannot_pack("only some of its inputs are pooled")
        return SUMMARY
    if node.keys.distribute and axes == {2}:
        return 2
    init.slots = slots
    return layer.pack(init)
