"""Finds the values of a model's inputs that are indices or masks, so data can be checked."""

import numpy as np
from numpy.typing import NDArray

from nntcli.graph.lowering import Lowering, Mode
from nntcli.graph.network import NetworkGraph
from nntcli.ops.dtypes import DType
from nntcli.ops.map import Map
from nntcli.ops.tensor import Tensor, View

Limits = NDArray[np.float64]
"""For each value: an index's upper bound, infinity for a mask, or else NaN."""


def input_limits(graph: NetworkGraph) -> list[Limits | None]:
    """Traces each limit back from the layer that sets it, through ops that only copy values."""
    if not any(node.limits for node in graph.nodes.values()):
        return [None for node in graph.inputs for _ in node.input_shapes]
    lowering = Lowering(graph, Mode.INFER, 1, update=lambda *unused: ())
    step = lowering.step()
    found: dict[Tensor, Limits] = {}

    def limits_of(view: View) -> Limits:
        if view.tensor not in found:
            found[view.tensor] = np.full(view.tensor.size, np.nan)
        strides = [8 * stride for stride in view.strides]
        return np.ndarray(view.shape, np.float64, found[view.tensor], 8 * view.offset, strides)

    for name, node in graph.nodes.items():
        for number, limit in node.limits.items():
            limits_of(lowering.runs[name].inputs[number])[...] = limit
    for op in reversed(step.ops):
        if isinstance(op, Map) and op.is_copy and op.outputs[0].tensor in found:
            source = limits_of(op.inputs[0])
            source[...] = np.fmin(source, limits_of(op.outputs[0]))
    return [_within_type(found.get(view.tensor), view.tensor.dtype) for view in step.inputs]


def _within_type(limits: Limits | None, dtype: DType) -> Limits | None:
    """An index must also be one that the input's type holds exactly."""
    if limits is None:
        return None
    return np.where(np.isfinite(limits), np.minimum(limits, dtype.exact_integers), limits)
