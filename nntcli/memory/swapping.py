"""Rewrites a step so that tensors wait in a file while nothing uses them.

Each stay in the arena is a tensor of its own, so the planner needs to know nothing of this.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from nntcli.kernels.selection import as_transposition
from nntcli.ops.dividing import WIDEST_VECTOR, cut, even_share
from nntcli.ops.flow import Gap
from nntcli.ops.map import assign
from nntcli.ops.op import Op, Phase, Site
from nntcli.ops.step import Step
from nntcli.ops.swap import SwapIn, SwapOut
from nntcli.ops.tensor import Role, Tensor, View

STAGED_VALUES = 2**18


class Stream(NamedTuple):
    """A weight that is read from its own file, which has another layout and maybe another type."""

    weight: View
    stored: View


Absent = Mapping[Tensor, Stream | None]
"""The lasting tensors that are in memory only while they are used. Without a stream, the tensor
itself is given a place in the swap file."""


def swap(step: Step, gaps: Iterable[Gap], absent: Absent) -> Step:
    returns: dict[Tensor, set[int]] = {tensor: set() for tensor in absent}
    for gap in gaps:
        returns.setdefault(gap.tensor, set()).add(gap.before)
    before: dict[int, list[Op]] = defaultdict(list)
    after: dict[int, list[Op]] = defaultdict(list)
    copies: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)
    for tensor, starts in returns.items():
        stays, is_absent = _stays(step.flow.uses(tensor), starts), tensor in absent
        place = tensor if is_absent else replace(tensor, role=Role.SWAPPED, original=tensor)
        for stay in stays:
            copy = tensor
            if is_absent or stay is not stays[0]:
                copy, stream = replace(tensor, original=tensor), absent.get(tensor)
                before[stay[0]] += (
                    _read(copy, stream) if stream else [SwapIn(copy.flat, place.flat)]
                )
                for position in stay:
                    copies[position][tensor] = copy
            # Right after the last write, while the values are cached.
            writes = set(stay).intersection(step.flow.writes(tensor))
            if writes and (is_absent or stay is not stays[-1]):
                after[max(writes)].append(SwapOut(place.flat, copy.flat))
    ops: list[Op] = []
    for position, op in enumerate(step.ops):
        site = Site(op.site.layer, Phase.SWAP)
        ops += [each.placed(site) for each in (*after[-1] * (position == 0), *before[position])]
        ops.append(op.with_tensors(copies[position]))
        ops += [each.placed(site) for each in after[position]]
    return step.with_ops(ops)


def look_ahead(step: Step, distance: int) -> Step:
    """Each read asks for the one that comes `distance` later, in this step or the next."""
    reads = [position for position, op in enumerate(step.ops) if isinstance(op, SwapIn)]
    ops, distance = list(step.ops), min(distance, len(reads) - 1)
    for number, position in enumerate(reads if distance > 0 else ()):
        read, later = ops[position], reads[(number + distance) % len(reads)]
        assert isinstance(read, SwapIn)
        place = ops[later].reads[0]
        # What is written in between will be in the page cache anyway.
        if not any(_is_between(w, position, later) for w in step.flow.writers[place.tensor]):
            ops[position] = replace(read, upcoming=place)
    return step.with_ops(ops)


def _is_between(position: int, first: int, last: int) -> bool:
    return first < position < last if first < last else not last <= position <= first


def _stays(uses: list[int], starts: Collection[int]) -> list[list[int]]:
    stays: list[list[int]] = []
    for position in uses:
        if position in starts or not stays:
            stays.append([])
        stays[-1].append(position)
    return stays


def _read(copy: Tensor, stream: Stream) -> Iterator[Op]:
    weight, stored = stream.weight._replace(tensor=copy), stream.stored
    if weight.walks_like(stored) and copy.dtype == stored.tensor.dtype:
        yield SwapIn(weight, stored)
        return
    rows = weight.shape[0]
    for part in cut(
        rows, even_share(rows, max(STAGED_VALUES * rows // copy.size, 1), WIDEST_VECTOR)
    ):
        staged = stored.slice(0, part).like(f"{copy.name}:staged", Role.WORKSPACE)
        yield SwapIn(staged, stored.slice(0, part))
        yield as_transposition(assign(weight.slice(0, part), staged))
