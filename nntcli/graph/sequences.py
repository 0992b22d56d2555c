"""Follows `Packed` sequences through a graph, and refuses the layers that would mix them.

Up to the pooling, a step has one sample, whose rows are the positions of all its sequences. After
it, each slot is a sample, so the layers there need to know nothing of sequences.
"""

from nntcli.graph.node import LayerNode
from nntcli.layers.arithmetic import ElementWise
from nntcli.layers.context import InitLayerContext, Packed
from nntcli.layers.ensemble import EnsembleMean
from nntcli.layers.layer import SUMMARY, Ops
from nntcli.ops.formula import if_greater, value
from nntcli.ops.map import assign
from nntcli.ops.reduction import Sum
from nntcli.ops.tensor import Role, View, new_tensor


def accept_packed(node: LayerNode, init: InitLayerContext, slots: int) -> int | None:
    """The outputs' axis of positions, SUMMARY if they are pooled, or None if they are constant."""
    layer, axes = node.layer, set(init.position_axes)
    if axes == {None}:
        return None
    if layer.mixes_samples(node.keys.trainable):
        hint = "Use layer_normalization, or freeze it."
        raise init.cannot_pack(f"{layer.type} would learn from a batch's unused places", hint)
    if isinstance(layer, EnsembleMean):
        raise init.cannot_pack("its members cannot be trained apart", "Use reduce_mean.")
    if SUMMARY in axes:
        # A constant has one sample, which only an elementwise layer repeats for each slot.
        if axes - {SUMMARY, None} or (None in axes and not isinstance(layer, ElementWise)):
            raise init.cannot_pack("only some of its inputs are pooled")
        return SUMMARY
    if node.keys.distribute and axes == {2}:
        return 2
    init.slots = slots
    return layer.pack(init)


def weigh_slots(weights: View, packed: Packed) -> Ops:
    """weights[slots, ...] turn a mean over all slots into the mean over those that have a text."""
    slots, name = weights.shape[0], weights.tensor.name
    is_used = new_tensor(f"{name}:is_used", (slots,), Role.ACTIVATION)
    used = new_tensor(f"{name}:used", (1,), Role.ACTIVATION)
    starts, ends = (packed.starts.slice(0, range(n, n + slots)) for n in (0, 1))
    yield assign(is_used, if_greater(ends, starts, 1, 0))
    yield Sum(used, is_used)
    yield assign(weights, value(is_used.reshape(slots, 1, 1, 1)) * slots / used.reshape(1, 1, 1, 1))
