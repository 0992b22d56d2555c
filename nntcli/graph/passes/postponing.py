"""Computes some gradients later, to save memory.

When updates wait for all gradients, as with clipping, each gradient stays in memory until the end.
If it is larger than the tensors that it is computed from, it is cheaper to keep those instead.
"""

from dataclasses import replace
from itertools import groupby

from nntcli.graph.updates import ALL_LAYERS
from nntcli.ops.flow import Flow
from nntcli.ops.op import Phase, Site
from nntcli.ops.step import Step


def postpone_gradients(step: Step) -> Step:
    """Moves such gradients to the end of the backward pass, when the activations are gone."""
    sites = [op.site for op in step.ops]
    all_gradients = Site(ALL_LAYERS, Phase.CALC_GRADIENT)  # of the ops that need every gradient
    if all_gradients not in sites:
        return step
    flow, end = step.flow, sites.index(all_gradients)
    late: set[int] = set()
    for site, group in groupby(range(end), key=lambda position: sites[position]):
        positions = list(group)
        if site.phase is Phase.CALC_GRADIENT and _gains_by_waiting(step, flow, positions, end):
            late.update(positions)
    order = [position for position in range(end) if position not in late] + sorted(late)
    return replace(step, ops=[*(step.ops[position] for position in order), *step.ops[end:]])


def _gains_by_waiting(step: Step, flow: Flow, positions: list[int], end: int) -> bool:
    """Whether the ops at those positions may move to `end`, and memory is saved if they do."""
    last, ops = positions[-1], [step.ops[position] for position in positions]
    reads = [view for op in ops for view in op.reads]
    written = {view.tensor for op in ops for view in op.writes}
    users = (user for t in written for user in (*flow.readers[t], *flow.writers[t]))
    if any(last < user < end for user in users) or not flow.stay_unchanged(reads, last, end):
        return False
    sources = {view.tensor for view in reads if not view.tensor.outlives_step} - written
    # A gradient that these ops only add to takes its memory anyway.
    new = [tensor for tensor in written if flow.writers[tensor][0] >= positions[0]]
    results = (tensor for tensor in new if max(flow.readers[tensor], default=0) >= end)
    return sum(tensor.bytes for tensor in sources) < sum(tensor.bytes for tensor in results)
