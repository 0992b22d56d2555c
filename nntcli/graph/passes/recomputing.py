"""Dropping a tensor over a gap in its use, and running the ops that made it again."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nntcli.graph.passes.fusion import inline_formulas
from nntcli.ops.flow import Gap
from nntcli.ops.map import Map
from nntcli.ops.op import Op, Phase, Site
from nntcli.ops.row_norm import NormalizeRows
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, Tensor

MIN_BYTES = 2**19
"""By default, a smaller tensor is not worth a second pass."""
MAX_OPS = 64
SMALL = 16
"""A source that is this many times smaller than the result may be kept alive for it."""


class Recomputation(NamedTuple):
    gap: Gap
    recipe: list[int]  # positions of ops
    sources: set[Tensor]  # what they read, which must be there at the end of the gap


def recompute_formulas(step: Step) -> Step:
    """Recomputes norms and activations whose input the backward pass keeps anyway."""
    # Dropping a gate's activation joins it to the gated product, which can then be dropped too.
    while chosen := compatible(_cheap_recomputations(step)):
        # Where only a formula reads the new tensor, it need not be stored at all.
        step = inline_formulas(recompute(step, chosen))
    return step


def _cheap_recomputations(step: Step) -> Iterator[Recomputation]:
    """Those of one pass over memory, for tensors that would wait for the backward pass."""
    made = (v.tensor for op in step.ops if isinstance(op, Map | NormalizeRows) for v in op.writes)
    large = [t for t in made if t.bytes >= MIN_BYTES and t.role is Role.ACTIVATION]
    for each in find_recomputations(step, dict.fromkeys(large), most_ops=1):
        earlier, later = (step.ops[n].site.phase for n in (each.gap.after, each.gap.before))
        if earlier is Phase.FORWARD and later is not Phase.FORWARD:
            yield each


def find_recomputations(
    step: Step, tensors: Iterable[Tensor], most_ops: int = MAX_OPS
) -> Iterator[Recomputation]:
    """How each tensor could be recomputed after its longest gap, for those that can be."""
    for tensor in tensors:
        gaps = step.flow.gaps(tensor) if tensor not in step.flow.results else []
        gap = max(gaps, key=lambda gap: gap.before - gap.after, default=None)
        if gap and (recomputation := _trace_back(step, gap, most_ops)):
            yield recomputation


def compatible(recomputations: Iterable[Recomputation]) -> list[Recomputation]:
    """Leaves out those that would drop an earlier one's source, or need what that drops."""
    chosen: list[Recomputation] = []
    dropped: set[Tensor] = set()
    needed: set[Tensor] = set()
    for each in recomputations:
        if each.gap.tensor not in needed and dropped.isdisjoint(each.sources):
            chosen.append(each)
            dropped.add(each.gap.tensor)
            needed |= each.sources
    return chosen


def recompute(step: Step, recomputations: Iterable[Recomputation]) -> Step:
    due: dict[int, list[Recomputation]] = defaultdict(list)
    for each in recomputations:
        due[each.gap.before].append(each)
    ops: list[Op] = []
    replacements: dict[Tensor, Tensor] = {}
    for position, op in enumerate(step.ops):
        for gap, positions, _ in due.get(position, ()):
            recipe = [step.ops[each] for each in positions]
            made = (view.tensor for each in recipe for view in each.writes)
            fresh = {tensor: replace(tensor, name=f"{tensor.name}:again") for tensor in made}
            ops += [
                each.with_tensors(fresh).placed(Site(each.site.layer, Phase.RECOMPUTE))
                for each in recipe
            ]
            replacements[gap.tensor] = fresh[gap.tensor]
        ops.append(op.with_tensors(replacements))
    return step.with_ops(ops)


def _trace_back(step: Step, gap: Gap, most_ops: int) -> Recomputation | None:
    """Follows the writers back to tensors that are still alive and unchanged when the gap ends."""
    flow, wanted = step.flow, [gap.tensor]
    recipe: set[int] = set()
    sources: set[Tensor] = set()
    for tensor in wanted:
        writers = flow.writes(tensor)
        if tensor.outlives_step or not 0 <= writers[0] <= writers[-1] <= gap.after:
            return None
        for position in (each for each in writers if each not in recipe):
            recipe.add(position)
            op = step.ops[position]
            wanted += {view.tensor: None for view in op.writes if view.tensor not in wanted}
            for view in (view for view in op.reads if view.tensor not in wanted):
                source = view.tensor
                is_there = source.outlives_step or flow.readers[source][-1] >= gap.before
                if not (is_there or SMALL * source.bytes <= gap.tensor.bytes):
                    wanted.append(source)
                elif flow.stay_unchanged([view], position, gap.before):
                    sources.add(source)
                else:
                    return None
        if len(recipe) > most_ops:
            return None
    return Recomputation(gap, sorted(recipe), sources - set(wanted))
